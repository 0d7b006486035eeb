"""Google's SigLIP 2: its transformer block, and its text encoder as a graph with a tokenizer."""

import json
import math
from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, normalizers, processors
from torch import Tensor, nn

from virreq_export.cpu_variant import int8_transformer
from virreq_export.layers import attend
from virreq_export.sources import GraphSource, Sample, TextSource, fixed
from virreq_export.weights import download_errors, pretrained
from virreq_sdk.bundle import TextEncoderEntry, Weights

SIGLIP = Weights(origin="google/siglip2-base-patch16-224", licence="Apache-2.0")
NAME = "siglip2-b-16"
TOKENS = 64  # every sentence is padded to this: the model does its thinking in the padding


@cache
def load_siglip() -> Any:
    return pretrained("SiglipModel", SIGLIP.origin)


def perceptron(mlp: Any, x: Tensor) -> Tensor:
    x = mlp.fc1(x)
    # The model's approximate GELU, in the order that ONNX Runtime fuses into one node.
    return mlp.fc2(x * 0.5 * ((math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh() + 1))  # type: ignore[no-any-return]


def transform(layers: Any, x: Tensor) -> Tensor:
    for layer in layers:
        own, normed = layer.self_attn, layer.layer_norm1(x)
        x = x + own.out_proj(attend(own.q_proj(normed), own.k_proj(normed), own.v_proj(normed), own.num_heads))
        x = x + perceptron(layer.mlp, layer.layer_norm2(x))
    return x


class TextEncoder(nn.Module):
    """(1, TOKENS, 768) token vectors to (1, 768).

    One sentence at a time, since int8 would let the sentences of a batch change each other's last digits.
    """

    def __init__(self, text: Any) -> None:
        super().__init__()
        self.positions, self.layers = text.embeddings.position_embedding, text.encoder.layers
        self.norm, self.head = text.final_layer_norm, text.head

    def forward(self, tokens: Tensor) -> tuple[Tensor]:
        return (self.head(self.norm(transform(self.layers, tokens + self.positions.weight)[:, -1])),)


def stock_tokenizer() -> Tokenizer:
    with download_errors(SIGLIP.origin):
        return Tokenizer.from_pretrained(SIGLIP.origin)


def siglip_tokenizer() -> tuple[Tokenizer, list[int]]:
    """A tokenizer that splits lower-case text as the model's own does, and the model's id of each of its tokens.

    The model's own takes 300 MB. Most of that is tokens with capitals, which the model never saw, and merges that
    never apply: a token always comes from the same two.
    """
    original = json.loads(stock_tokenizer().to_str())["model"]
    ids = {token: index for token, index in original["vocab"].items() if token == token.lower() or "<0x" in token}
    ranks = {(left, right): rank for rank, (left, right) in enumerate(original["merges"])}
    merges = sorted(filter(None, (_last_merge(token, ranks) for token in ids)), key=ranks.__getitem__)
    vocabulary = {token: index for index, token in enumerate(ids)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.NFC(), normalizers.Lowercase(), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    end = [("<eos>", vocabulary["<eos>"])]
    tokenizer.post_processor = processors.TemplateProcessing(single="$A <eos>", special_tokens=end)
    tokenizer.enable_padding(pad_id=vocabulary["<pad>"], length=TOKENS)
    return tokenizer, list(ids.values())


def _last_merge(token: str, ranks: dict[tuple[str, str], int]) -> tuple[str, str] | None:
    """The two pieces that byte-pair encoding joins into a token, if it gets that far."""
    pieces = list(token)
    while joins := [(ranks[pair], at) for at, pair in enumerate(pairwise(pieces)) if pair in ranks]:
        if len(pieces) == 2:
            return pieces[0], pieces[1]
        _, at = min(joins)
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return None


def text_source(templates: Sequence[str], calibration: Sequence[str]) -> TextSource:
    text, (tokenizer, ids) = load_siglip().text_model, siglip_tokenizer()
    vectors = text.embeddings.token_embedding.weight.detach()[ids].numpy().astype(np.float16)

    def sample(prompt: str) -> Sample:
        return {"tokens": vectors[[tokenizer.encode(templates[0].format(prompt)).ids]].astype(np.float32)}

    graph = GraphSource(
        name=f"{NAME}.text",
        module=TextEncoder(text),
        inputs={"tokens": fixed(1, TOKENS, vectors.shape[1])},
        outputs=["embeddings"],
        samples=[sample("small license plate"), sample("café")],
        variants={"int8": int8_transformer},
        calibration=list(map(sample, calibration)),
        reference=partial(_stock_text, text),
    )
    entry = TextEncoderEntry(
        templates=list(templates),
        graph=graph.name,
        tokenizer=f"{NAME}.tokenizer.json",
        token_vectors=f"{NAME}.tokens.npy",
        weights=[SIGLIP],
    )
    return TextSource(NAME, entry, graph, tokenizer.to_str(), vectors)


def _stock_text(text: Any, tokens: Tensor) -> list[Tensor]:
    x = text.encoder(text.embeddings(inputs_embeds=tokens)).last_hidden_state
    return [text.head(text.final_layer_norm(x)[:, -1])]
