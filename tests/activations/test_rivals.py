"""A random model is the true form of a text that was sampled from it. The others are trained for a moment."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from ffn_inspect import measure_activations
from ffn_inspect.activations.rivals import substitute
from ffn_inspect.activations.rivals.questions import questions
from fixtures.tiny import build, tiny_config

WORDS, CONTEXT, WINDOWS = 24, 64, 8
SENTINELS = list(range(WORDS + 1, WORDS + 17))
VOCABULARY = 48
FEW_EXPERTS = {
    "deepseek_v3": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "deepseek_v4": {"n_routed_experts": 4, "num_experts_per_tok": 2, "hc_sinkhorn_iters": 1},
}


def word_tokenizer(sentinels=False, mask_token=None):
    """Word `wN` has the id N, and no special token is added to a text."""
    tokens = [f"w{n}" for n in range(WORDS)] + ["<mask>"]
    tokens += [f"<extra_id_{n}>" if sentinels else f"w{number}" for n, number in enumerate(SENTINELS)]
    tokens += [f"w{n}" for n in range(len(tokens), VOCABULARY)]
    backend = Tokenizer(models.WordLevel({token: n for n, token in enumerate(tokens)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, mask_token=mask_token)


def small(model_type, **overrides):
    ids = {"pad_token_id": VOCABULARY - 1, "bos_token_id": 1, "eos_token_id": 2}
    return build(tiny_config(model_type, **overrides) | ids | {"vocab_size": VOCABULARY})


def publish(model, ids, folder, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "text.txt").write_text(" ".join(tokenizer.convert_ids_to_tokens(ids.flatten().tolist())))
    return folder


@pytest.fixture(scope="module")
def author(tmp_path_factory):
    """A copy of a confident random model with strong FFNs, beside a text that it wrote."""
    folders = {}

    @torch.no_grad()
    def write(model_type):
        model = small(model_type, tie_word_embeddings=False, **FEW_EXPERTS.get(model_type, {}))
        model.lm_head.weight *= 5
        for name, parameter in model.named_parameters():
            if "down_proj" in name or "mlp.c_proj" in name:
                parameter *= 4
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(WORDS, (WINDOWS, 1), generator=generator)
        while ids.shape[1] < CONTEXT:
            chances = model(ids, use_cache=False).logits[:, -1].softmax(-1)
            ids = torch.cat([ids, torch.multinomial(chances, 1, generator=generator)], 1)
        return publish(model, ids, tmp_path_factory.mktemp(model_type), word_tokenizer())

    def copy(model_type):
        if model_type not in folders:
            folders[model_type] = write(model_type)
        return shutil.copytree(folders[model_type], tmp_path_factory.mktemp("copy") / model_type)

    return copy


def rivals_of(folder, **more):
    more = {"context": CONTEXT, "device": "cpu"} | more
    return measure_activations(folder, text=folder / "text.txt", rivals=True, **more).rivals


def run(cli, folder, *more):
    text = "--text", folder / "text.txt", "--context", CONTEXT
    return cli("activations", folder, *text, "--device", "cpu", "--rivals", *more)


def configure(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file(change(load_file(file)), file)


def exchanged(first, second):
    other = {first: second, second: first}
    return lambda tensors: {".".join(other.get(p, p) for p in n.split(".")): t for n, t in tensors.items()}


def loss_in_transformers(folder, **config):
    ids = word_tokenizer()((folder / "text.txt").read_text(), return_tensors="pt").input_ids.view(-1, CONTEXT)
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder, **config)(ids, labels=ids).loss.item()


def test_a_sound_model_fits_and_losses_are_those_of_transformers(cli, author):
    outcome = run(cli, folder := author("llama"), "--json")
    found = outcome.json["rivals"]
    (contest,) = found["contests"]
    losses = {rival["name"]: rival["loss"] for rival in contest["rivals"]}
    assert (outcome.code, found["status"], found["task"], found["tokens"]) == (0, "fits", "next_token", 8 * 63)
    assert found["loss"] == pytest.approx(loss_in_transformers(folder), rel=1e-4)
    assert losses["reglu"] == pytest.approx(loss_in_transformers(folder, hidden_act="relu"), rel=1e-4)
    assert "clamped_swiglu,limit=10,clamp=before" in contest["tied"]
    rewrite(folder, exchanged("gate_proj", "up_proj"))
    assert losses["gate and up swapped"] == pytest.approx(loss_in_transformers(folder), rel=1e-4)


def test_a_wrong_activation_is_a_finding(cli, author):
    configure(folder := author("llama"), hidden_act="relu2")
    outcome = run(cli, folder)
    words = " ".join(outcome.out.split())
    assert outcome.code == 1
    assert "the weights clearly fit swiglu better than the config's gated:relu2" in words
    assert max(map(len, outcome.out.splitlines())) <= 80


def test_the_other_gelu_is_no_finding(author):
    configure(folder := author("gpt2"), activation_function="gelu")
    (contest,) = rivals_of(folder).contests
    assert (contest.form.activation, contest.status) == ("gelu", "fits")
    assert "plain:gelu_tanh" in contest.tied


def test_swapped_experts_are_named_beside_sound_dense_layers(author):
    def swap_experts(tensors):
        experts = {name: tensors.pop(name) for name in list(tensors) if ".experts." in name}
        return tensors | exchanged("gate_proj", "up_proj")(experts)

    rewrite(folder := author("deepseek_v3"), swap_experts)
    (contest,) = rivals_of(folder).contests
    assert contest.best == "gate and up swapped, only in model.layers.N.mlp.experts"


def test_interleaved_rows_are_named(cli, author):
    def interleave(tensors):
        return {n: torch.stack(t.chunk(2), 1).flatten(0, 1) if "gate_up" in n else t for n, t in tensors.items()}

    rewrite(folder := author("phi3"), interleave)
    outcome = run(cli, folder, "--format", "html")
    assert outcome.code == 1
    assert "halves taken as alternating rows” better than" in outcome.out


def test_a_clamp_that_was_not_trained_is_named(author):
    configure(folder := author("deepseek_v4"), swiglu_limit=0.25)
    (contest,) = rivals_of(folder).contests
    assert (contest.status, contest.best) == ("beaten", "swiglu")


def trained(model_type, task, folder, **overrides):
    """On a text that counts upwards."""
    generator, tokenizer = random.Random(0), word_tokenizer(mask_token="<mask>" if task == "masked_tokens" else None)
    model = small(model_type, **overrides)
    for name, parameter in model.named_parameters():
        if name.endswith(("mlp.Wo.weight", "wo.weight")):
            parameter.data *= 8  # or attention learns the task alone
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)

    def windows(count):
        starts = [generator.randrange(WORDS) for _ in range(count)]
        return [[(start + at) % WORDS for at in range(CONTEXT)] for start in starts]

    for _ in range(60):
        asked = questions(task, tokenizer, windows(4))
        labels = torch.tensor([question.targets for question in asked])
        loss = model(torch.tensor([question.inputs for question in asked]), labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return publish(model, torch.tensor(windows(WINDOWS)), folder, tokenizer)


def test_a_masked_model(tmp_path):
    folder = trained("modernbert", "masked_tokens", tmp_path)
    sound = rivals_of(folder)
    assert (sound.task, sound.tokens, sound.status) == ("masked_tokens", WINDOWS * CONTEXT // 4, "fits")
    assert rivals_of(folder) == sound
    rewrite(folder, lambda tensors: {n: t.roll(len(t) // 2, 0) if "Wi" in n else t for n, t in tensors.items()})
    assert rivals_of(folder).contests[0].best == "gate and up swapped"


def test_an_encoder_decoder(tmp_path):
    folder = trained("mt5", "continuation", tmp_path, decoder_start_token_id=VOCABULARY - 1)
    sound = rivals_of(folder)
    assert (sound.task, sound.status) == ("continuation", "fits")
    rewrite(folder, exchanged("wi_0", "wi_1"))
    (contest,) = rivals_of(folder).contests
    assert "gate and up swapped" in (contest.best, *contest.tied)
    assert contest.status == "beaten"


def test_masked_spans_give_the_text_back():
    text = [n % WORDS for n in range(100)]
    (question,) = questions("masked_spans", word_tokenizer(sentinels=True), [text])
    hidden = {question.targets[at]: question.targets[at + 1 : at + 3] for at in range(0, len(question.targets), 3)}
    assert list(hidden) == SENTINELS[:12]
    assert [token for shown in question.inputs for token in hidden.get(shown, [shown])] == text
    assert [question.targets[at] for at in question.scored] == [token for span in hidden.values() for token in span]


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss", "llama4_text", "bitnet", "gemma3n_text", "apertus", "bart"])
def test_an_untrained_model_cannot_tell_though_its_form_is_reproduced(reader, model_type):
    (contest,) = measure_activations(reader(model_type), tokens=256, rivals=True, device="cpu").rivals.contests
    assert (contest.status, "untrained" in contest.reason) == ("unknown", True)
    assert len({rival.loss for rival in contest.rivals}) > 4


def test_a_rival_that_only_makes_a_model_less_sure_is_no_finding(author):
    folder = author("llama")
    (folder / "text.txt").write_text(" ".join(f"w{n}" for n in random.Random(0).choices(range(WORDS), k=512)))
    assert rivals_of(folder).status == "unknown"


def test_a_short_text_cannot_tell(cli, author):
    configure(folder := author("llama"), hidden_act="relu2")
    outcome = run(cli, folder, "--tokens", 200)
    assert (outcome.code, "the text is too short" in outcome.out) == (2, True)


def test_a_model_without_a_head_cannot_tell(author):
    configure(folder := author("llama"), architectures=["LlamaModel"])
    assert "predicts no tokens" in rivals_of(folder).contests[0].reason


def test_code_that_computes_another_form_cannot_tell(author, monkeypatch):
    folder = author("llama")
    monkeypatch.setattr("transformers.models.llama.modeling_llama.ACT2FN", {"silu": torch.nn.ReLU()})
    (contest,) = rivals_of(folder).contests
    assert (contest.status, contest.rivals) == ("unknown", ())
    assert "does not compute swiglu in model.layers.0.mlp" in contest.reason


def test_a_substitution_that_does_not_reproduce_the_loss_cannot_tell(author, monkeypatch):
    monkeypatch.setattr(substitute, "linear", lambda *operands: -torch.nn.functional.linear(*operands))
    assert "does not reproduce the model" in rivals_of(author("llama")).contests[0].reason


def test_each_form_has_its_own_contest(reader):
    folder = reader("t5gemma", **{"encoder.hidden_activation": "relu"})
    contests = measure_activations(folder, tokens=256, rivals=True, device="cpu").rivals.contests
    assert [(c.form.spec, "encoder" in c.places[0], len(c.places), bool(c.rivals)) for c in contests] == [
        ("reglu", True, 1, True),
        ("geglu:gelu_tanh", False, 1, True),
    ]


def test_bfloat16_gives_the_same_verdict(author):
    rewrite(folder := author("llama"), exchanged("gate_proj", "up_proj"))
    assert rivals_of(folder, dtype="bfloat16").contests[0].best == "gate and up swapped"


@pytest.mark.hub
def test_a_published_model_fits():
    (contest,) = measure_activations("distilbert/distilgpt2", tokens=256, rivals=True, device="cpu").rivals.contests
    assert (contest.status, "plain:gelu" in contest.tied) == ("fits", True)
