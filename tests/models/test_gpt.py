import math

import pytest
import torch

from lmprep.errors import LmprepError
from lmprep.models.building import build_model
from lmprep.models.gpt.settings import GptSettings
from lmprep.models.registry import resolve_model

VOCAB, SEQ_LEN, EOD = 23, 12, 0
VARIANTS = [{}, {"kv_heads": 2, "rope_base": 50}, {"restart_at_documents": True, "kv_heads": 1}]


def fresh(**keys):
    torch.manual_seed(0)
    settings = resolve_model({"width": 32, "layers": 2} | keys)
    return build_model(settings, vocab_size=VOCAB, seq_len=SEQ_LEN, eod_id=EOD)


def noisy(**keys):
    """Several weights start at zero or one, which would hide a fault."""
    model = fresh(**keys).double().eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    return model


def tokens(length):
    ids = torch.randint(1, VOCAB, (2, length))
    ids[0, 3], ids[1, 6:8] = EOD, EOD
    return ids


@pytest.mark.parametrize("keys", VARIANTS)
def test_later_tokens_never_move_earlier_logits(keys):
    model, ids = noisy(**keys), tokens(SEQ_LEN)
    before = model.logits(ids)
    for t in range(1, SEQ_LEN):
        changed = torch.cat((ids[:, :t], (ids[:, t:] + 1) % VOCAB), dim=1)
        after = model.logits(changed)
        assert torch.equal(after[:, :t], before[:, :t])
        assert not torch.allclose(after[:, t], before[:, t])


@pytest.mark.parametrize("keys", VARIANTS)
@pytest.mark.parametrize("pieces", [[1] * 12, [5, 1, 4, 2], [12]])
def test_cached_decoding_equals_the_full_pass(keys, pieces):
    model, ids = noisy(**keys), tokens(SEQ_LEN)
    expected, cache, read = model.logits(ids), None, 0
    for piece in ids.split(pieces, dim=1):
        model.decode(piece + 1 - piece, cache)  # a cache can be used again
        logits, cache = model.decode(piece, cache)
        read += piece.shape[1]
        torch.testing.assert_close(logits, expected[:, read - 1])


@pytest.mark.parametrize("keys", VARIANTS)
def test_decoding_past_seq_len_equals_the_full_pass_on_the_latest_tokens(keys):
    model, ids = noisy(**keys), tokens(50)
    _, cache = model.decode(ids[:, :20])
    assert torch.equal(cache.input_ids, ids[:, 20 - SEQ_LEN : 20])
    for end in range(21, 51):
        logits, cache = model.decode(ids[:, end - 1 : end], cache)
        context = cache.input_ids.shape[1]
        assert SEQ_LEN // 2 <= context <= SEQ_LEN
        torch.testing.assert_close(logits, model.logits(ids[:, end - context : end])[:, -1])


def test_with_restarts_each_document_is_read_as_if_alone():
    model, plain, ids = noisy(restart_at_documents=True), noisy(), tokens(SEQ_LEN)
    for row, lengths in enumerate([[4, 8], [7, 1, 4]]):
        alone = [plain.logits(document[None])[0] for document in ids[row].split(lengths)]
        torch.testing.assert_close(model.logits(ids)[row], torch.cat(alone))


def test_restarts_need_to_know_the_end_of_document_id():
    settings = resolve_model({"restart_at_documents": True})
    with pytest.raises(LmprepError, match=r"restart_at_documents.*--tokenizer"):
        build_model(settings, vocab_size=VOCAB, seq_len=SEQ_LEN, eod_id=None)


def test_a_fresh_model_guesses_uniformly():
    ids = tokens(SEQ_LEN)
    assert fresh()(ids, ids).loss_sum.item() / ids.numel() == pytest.approx(math.log(VOCAB))


@pytest.mark.parametrize("preset", GptSettings.PRESETS)
@pytest.mark.parametrize("keys", [{}, {"kv_heads": 2}])
def test_the_count_by_formula_equals_the_real_one(preset, keys):
    settings = resolve_model({"preset": preset} | keys)
    with torch.device("meta"):
        model = build_model(settings, vocab_size=50_304, seq_len=8, eod_id=0)
    assert sum(p.numel() for p in model.parameters()) == settings.parameter_count(50_304)
    assert model.roles().keys() == dict(model.named_parameters()).keys()
    assert list(model.roles().values()).count("matrix") == 7 * settings.layers
