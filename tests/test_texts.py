"""The bundles' tokenizers and text embeddings, against those of the libraries that the models come from."""

import hashlib
import io
import random
import unicodedata

import numpy as np
import open_clip
import pytest
import torch
from tokenizers import Tokenizer

from virreq_export import siglip
from virreq_export.weights import pretrained
from virreq_sdk import BundleError
from virreq_sdk.backends.cpu import CpuBackend
from virreq_sdk.bundle import Bundle
from virreq_sdk.texts import Texts, unit
from virreq_training.text import pretrained_clip

PROMPTS = ["car", "café crème", "it's a 3d t-shirt!", "猫"]  # a stored one, and new ones
PIECES = [
    *["a photo of the", "licence plate", "straße", "œuf", "łódź", "người đi bộ", "велосипед", "ποδήλατο", "دراجة"],
    *["אופניים", "साइकिल", "จักรยาน", "自行车", "じてんしゃ", "자전거", "2024", "3.14", "½", "😀", "👩‍👩‍👧", "🇯🇵", "𓃠"],
    *[" ", "  ", "...", "'s", "-", "_", "{}", "(", '"', "\\", "%", "€", "▁", "<", ">", "<0x41>"],
]


@pytest.fixture(scope="module")
def stock():
    return siglip.stock_tokenizer()


@pytest.fixture(scope="module")
def split(recognizer):
    """A function from a text to the default bundle's tokens, without their padding."""
    (entry,) = recognizer.bundle.manifest.text_encoders.values()
    tokenizer = Tokenizer.from_file(str(recognizer.bundle.file(entry.tokenizer)))
    tokenizer.no_padding()
    return lambda text: tokenizer.encode(text).tokens


def unpadded(encoding):
    return [token for token, counts in zip(encoding.tokens, encoding.attention_mask, strict=True) if counts]


def varied_texts(stock, count):
    """Joins of the pieces above, and of the model's own tokens, which between them reach merges of every rank."""
    rng = random.Random(0)
    for number in range(count):
        tokens = [stock.id_to_token(rng.randrange(500, 255_000)).replace("▁", " ") for _ in range(6)]
        text = "".join(rng.choices(PIECES + tokens * (number % 2 * 20), k=rng.randint(1, 8)))
        yield unicodedata.normalize("NFC", text.lower())


def test_the_pruned_tokenizer_splits_lower_case_as_the_stock_one(stock, split):
    for text in varied_texts(stock, 4000):
        assert split(text) == unpadded(stock.encode(text)), text


def test_capitals_and_decomposed_accents_are_split_as_plain_lower_case(stock, split):
    for text in ("A Photo of a CAR", "iPhone 15", "ÉCOLE", "Велосипед", "ΠΟΔΉΛΑΤΟ", "NGƯỜI ĐI BỘ"):
        assert split(text) == split(unicodedata.normalize("NFD", text)) == unpadded(stock.encode(text.lower()))


@pytest.mark.parametrize("mark", ["<eos>", "<pad>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<table>"])
def test_text_that_looks_like_a_special_token_stays_text(stock, split, mark):
    """The stock tokenizer picks these out first. Its byte-pair model alone says how they are spelt."""
    spelt = [token.value for token in stock.model.tokenize(f"a▁{mark}▁b")]
    assert split(f"a {mark} b") == [*spelt, "<eos>"]
    assert mark not in spelt


def test_int8_embeddings_are_close_to_transformers(recognizer, stock):
    ((name, entry),) = recognizer.bundle.manifest.text_encoders.items()
    text, (template,) = pretrained("SiglipTextModel", siglip.SIGLIP.origin), entry.templates
    tokens = [stock.encode(template.format(prompt)).ids for prompt in PROMPTS]
    with torch.no_grad():
        padded = torch.tensor([ids + [0] * (siglip.TOKENS - len(ids)) for ids in tokens])
        expected = unit(text(padded).pooler_output.numpy())
    cosines = Texts(recognizer.backend, name).embed(PROMPTS) @ expected.T
    assert cosines.diagonal().min() > 0.99 > cosines[~np.eye(len(PROMPTS), dtype=bool)].max()


def test_an_embedding_does_not_depend_on_what_else_is_embedded(recognizer):
    name, prompts = recognizer.type1.entry.text_encoder, [*PROMPTS, "far too long " * 40]
    together = Texts(recognizer.backend, name).embed(prompts)
    alone = [Texts(recognizer.backend, name).embed([prompt])[0] for prompt in prompts]
    np.testing.assert_array_equal(together, alone)


def test_braces_in_a_label_stay_text(recognizer):
    settings = recognizer.type1.settings.model_copy(update={"phrases": ["{part} of a {parent}", "{parent} {part}"]})
    assert settings.phrased(["{parent}", "{0} }{"], "{part}") == [
        "{parent} of a {part}",
        "{part} {parent}",
        "{0} }{ of a {part}",
        "{part} {0} }{",
    ]
    assert np.isfinite(recognizer.type1.texts.embed(["{0} }{ {}"])).all()


def saved(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda rows: b"", id="empty"),
        pytest.param(lambda rows: b"not an array", id="text"),
        pytest.param(lambda rows: saved(np.zeros((9, 768), np.float16))[:-9], id="cut short"),
        pytest.param(lambda rows: saved(np.zeros((9, 768), np.float16)), id="too few rows"),
        pytest.param(lambda rows: saved(np.zeros((rows, 2), np.float16)), id="too narrow"),
        pytest.param(lambda rows: saved(np.zeros(rows, np.float16)), id="flat"),
        pytest.param(lambda rows: saved(np.array([None])), id="pickled"),
    ],
)
def test_damaged_token_vectors_are_named(recognizer, damage, tmp_path):
    manifest = recognizer.bundle.manifest.model_copy(deep=True)
    ((name, entry),) = manifest.text_encoders.items()
    data = damage(len(np.load(recognizer.bundle.place(entry.token_vectors), "r")))
    (tmp_path / entry.token_vectors).write_bytes(data)
    manifest.files[entry.token_vectors], entry.embeddings = hashlib.sha256(data).hexdigest(), None
    recognizer.bundle.copy_file(entry.tokenizer, tmp_path)
    manifest.save(tmp_path)
    with pytest.raises(BundleError, match=r"is damaged \(.*tokens.npy holds no token vectors"):
        Texts(CpuBackend(Bundle(tmp_path)), name).embed(["okapi"])


def test_the_papers_embeddings_equal_open_clips(tiny_recognizer):
    (entry,) = tiny_recognizer.bundle.manifest.text_encoders.values()
    tokenizer, tokens = (
        Tokenizer.from_file(str(tiny_recognizer.bundle.file(entry.tokenizer))),
        open_clip.tokenize(PROMPTS),
    )
    assert [tokenizer.encode(prompt).ids for prompt in PROMPTS] == [ids[ids > 0].tolist() for ids in tokens]
    with torch.no_grad():
        expected = pretrained_clip("ViT-B-32").encode_text(tokens, normalize=True)
    np.testing.assert_allclose(tiny_recognizer.type1.texts.embed(PROMPTS), expected, atol=1e-5)
