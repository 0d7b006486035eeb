"""OpenAI's CLIP: its transformer block, and its text encoder as a graph with a tokenizer."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import open_clip
import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn

from virreq_export.layers import attend, split_qkv
from virreq_export.sources import GraphSource, TextSource
from virreq_sdk.bundle import ShapeRange, TextEncoderEntry
from virreq_sdk.texts import MAX_BATCH, MAX_TOKENS
from virreq_training.text import clip_weights, pretrained_clip

WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"

_shared_clip = cache(pretrained_clip)  # both families of a bundle may ask for it


class ClipBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block
        self.qkv = split_qkv(block.attn.in_proj_weight, block.attn.in_proj_bias)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        block, normed = self.block, self.block.ln_1(x)
        query, key, value = (layer(normed) for layer in self.qkv)
        x = x + block.attn.out_proj(attend(query, key, value, block.attn.num_heads, bias))
        return x + block.mlp(block.ln_2(x))  # type: ignore[no-any-return]


class TextEncoder(nn.Module):
    """(sentences, tokens) ids, padded with zeros to any length, to (sentences, 512)."""

    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.words, self.positions = clip.token_embedding, clip.positional_embedding
        self.blocks = nn.ModuleList(map(ClipBlock, clip.transformer.resblocks))
        self.norm, self.projection = clip.ln_final, clip.text_projection

    def forward(self, tokens: Tensor) -> tuple[Tensor]:
        places = torch.arange(tokens.shape[1])
        x = self.words(tokens) + self.positions[places]
        causal = (places[None] > places[:, None]) * -1e4  # finite in fp16 too
        for block in self.blocks:
            x = block(x, causal)
        end = tokens.float().argmax(1, keepdim=True) == places  # the end mark has the highest id
        return (self.norm((x * end[..., None]).sum(1)) @ self.projection,)


def clip_tokenizer() -> Tokenizer:
    """open_clip's vocabulary in the `tokenizers` library, which needs no torch."""
    original = open_clip.SimpleTokenizer()
    tokenizer = Tokenizer(models.BPE(original.encoder, list(original.bpe_ranks), end_of_word_suffix="</w>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    marks = [("<start>", original.sot_token_id), ("<end>", original.eot_token_id)]
    tokenizer.post_processor = processors.TemplateProcessing(single="<start> $A <end>", special_tokens=marks)
    return tokenizer


def text_source(architecture: str, templates: Sequence[str]) -> TextSource:
    clip, name = _shared_clip(architecture), f"clip-{architecture.lower()}"
    sentences = [["a photo of a small license plate.", "dog", "There is a café in the scene"], ["sky"]]
    padded = [open_clip.tokenize(batch).int() for batch in sentences]

    def reference(tokens: Tensor) -> list[Tensor]:
        return [clip.encode_text(nn.functional.pad(tokens.long(), (0, MAX_TOKENS - tokens.shape[1])))]

    graph = GraphSource(
        name=f"{name}.text",
        module=TextEncoder(clip),
        inputs={"tokens": ShapeRange(min=(1, 2), usual=(4, 12), max=(MAX_BATCH, MAX_TOKENS))},
        outputs=["embeddings"],
        samples=[{"tokens": tokens[:, tokens.any(0)].numpy()} for tokens in padded],
        reference=reference,
    )
    entry = TextEncoderEntry(
        templates=list(templates),
        graph=graph.name,
        tokenizer=f"{name}.tokenizer.json",
        weights=[clip_weights(architecture)],
    )
    return TextSource(name, entry, graph, clip_tokenizer().to_str())
