import datetime
import json

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import combs_jax as cj
from combs_jax.convert.hf_tokenizer import write_tokenizer

TEXTS = ["", " ", "Hello, world!", " two  spaces\n\ttab ", "naïve Việt 你好 🙂", "a</s> b<extra> c", "x = 12345"]
USER = [{"role": "user", "content": "Hi"}]
SIMPLE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}{{ eos_token }}{% endfor %}"
RICH = """{{ bos_token }}{{ strftime_now('%Y') }} {{ image_token }}
{% if tools %}
    {{ tools | tojson(indent=1) }}{{ tools[0] | tojson }}
{% endif %}
{% for message in messages %}
    {% if message.role == 'note' %}{% continue %}{% elif message.role == 'end' %}{% break %}{% endif %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content }}{{ 'tool_calls' in message }}{% endgeneration %}
    {% else %}
        {{ message.role }}: {{ message.content }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}assistant:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}
"""


def make(folder, single="<s> $A", files=None, **config):
    """A byte-level tokenizer's folder. `single` is what its pipeline puts around a text."""
    spellings = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "He"]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(spellings)}, [("H", "e")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing(single, special_tokens=[("<s>", 0), ("</s>", 1)])
    backend.enable_truncation(4)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"} | config
    for name, content in ({"tokenizer_config.json": config} | (files or {})).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return cj.load_tokenizer(folder)


def theirs(source):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(source)


def assert_same_tokens(ours, reference):
    for text in TEXTS:
        for special in (True, False):
            ids = reference.encode(text, add_special_tokens=special)
            assert ours.encode(text, add_special_tokens=special) == ids, text
            assert ours.decode(ids, not special) == reference.decode(ids, skip_special_tokens=not special)
    assert (ours.bos_id, ours.eos_id) == (reference.bos_token_id, reference.eos_token_id)


EXTRA = {"content": "<extra>", "special": True, "normalized": False}
STRIPPING = {"content": "</s>", "special": True, "normalized": False, "rstrip": True}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"single": "$A </s>"},
        {"single": "$A", "add_bos_token": True, "add_eos_token": True},  # tokenizer.json decides, not these
        {"add_bos_token": False},
        {"added_tokens_decoder": {"259": EXTRA, "1": STRIPPING}},
        {"additional_special_tokens": ["<extra>"]},
        {"files": {"special_tokens_map.json": {"eos_token": EXTRA}}},
    ],
)
def test_tokens_match_transformers(tmp_path, options):
    assert_same_tokens(make(tmp_path, **options), theirs(tmp_path))


def test_smollm2_matches_transformers(smollm2):
    ours, reference = cj.load_tokenizer(smollm2), theirs(smollm2)
    assert_same_tokens(ours, reference)
    assert ours.chat(USER) == reference.apply_chat_template(USER, add_generation_prompt=True)["input_ids"]

    # AutoTokenizer swaps in GPT-2's splitting, and so loses the file's isolation of digits. We keep to the file.
    as_stored = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(smollm2)
    assert ours.encode("a  1\n\n2") == as_stored.encode("a  1\n\n2") == [81, 256, 33, 1116, 34]


def test_exactly_one_bos(tmp_path):
    tok = make(tmp_path, chat_template=SIMPLE)
    for ids in (tok.encode("Hi"), tok.encode("<s>Hi"), tok.chat(USER), tok.encode(tok.render_chat(USER))):
        assert (ids[0], ids.count(0)) == (0, 1)
    assert 0 not in tok.encode("Hi", add_special_tokens=False)


def test_whether_the_pipeline_adds_bos(tmp_path):
    assert make(tmp_path, bos_token=None).bos_id == 0
    assert make(tmp_path, bos_token=None).adds_bos
    assert not make(tmp_path, "$A").adds_bos
    assert not make(tmp_path, "$A </s>", bos_token="</s>").adds_bos


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_generation_prompt": False},
        {"enable_thinking": False},
        {"tools": [{"name": "<größe>", "a": None}]},
        {"continue_final_message": True, "add_generation_prompt": False},
    ],
)
@pytest.mark.parametrize("template", [RICH, SIMPLE], ids=["rich", "simple"])
def test_templates_render_as_in_transformers(tmp_path, template, options):
    tok = make(tmp_path, chat_template=template, extra_special_tokens={"image_token": "<extra>"})
    messages = [*USER, {"role": "note", "content": "skipped"}, {"role": "assistant", "content": "{{ 6 * 7 }} "}]
    want = theirs(tmp_path).apply_chat_template(messages, tokenize=False, **{"add_generation_prompt": True} | options)
    assert tok.render_chat(messages, **options) == want
    assert "{{ 6 * 7 }}" in want


def test_loop_controls_the_date_and_empty_keys(tmp_path):
    messages = [{"role": "assistant", "content": "A", "tool_calls": None}, {"role": "end"}, *USER]
    text = make(tmp_path, chat_template=RICH).render_chat(messages)
    assert text.split() == [f"<s>{datetime.date.today().year}", "AFalseassistant:"]


def test_the_three_places_of_a_template(tmp_path):
    assert make(tmp_path, files={"chat_template.json": {"chat_template": "third"}}).render_chat(USER) == "third"
    assert make(tmp_path, chat_template="second").render_chat(USER) == "second"
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    files = {"chat_template.jinja": "\ufeffplain\r\n", "additional_chat_templates/tool_use.jinja": "tools"}
    for tok in (make(tmp_path, chat_template=named), make(tmp_path, files=files, chat_template="second")):
        assert (tok.render_chat(USER), tok.render_chat(USER, tools=[{}])) == ("plain", "tools")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "refuses these messages: roles must alternate"),
        ("{% for %}", "template failed"),
        ("{{ 1 / 0 }}", "template failed"),
        ("{{ messages.__class__ }}", "__class__, which is not allowed"),
        ("{{ strftime_now.__globals__ }}", "not allowed"),
        ("{{ messages.append(1) }}", "not allowed"),
        ("{% include 'tokenizer.json' %}", "template failed"),
        ("{{ range(10 ** 9) | list }}", "template failed"),
    ],
)
def test_a_template_that_fails_or_reaches_out(tmp_path, template, cause):
    with pytest.raises(cj.CombsError, match=cause):
        make(tmp_path, chat_template=template).chat(USER)


def test_a_template_cannot_call_the_objects_in_messages(tmp_path):
    tok = make(tmp_path, chat_template="{{ messages[0].image.tofile(path) }}")
    with pytest.raises(cj.CombsError, match="template failed"):
        tok.chat([{"role": "user", "image": np.ones(3)}], path=str(tmp_path / "written"))
    assert not (tmp_path / "written").exists()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda tok: tok.encode(b"Hi"), "must be a string"),
        (lambda tok: tok.encode("\ud800"), "not valid Unicode"),
        (lambda tok: tok.encode_batch("Hi"), "list of texts"),
        (lambda tok: tok.decode([-100]), "negative"),
        (lambda tok: tok.decode([[1], [2, 3]]), "flat list"),
        (lambda tok: tok.decode([1.5]), "token ids"),
        (lambda tok: tok.chat("Hi"), "messages must be"),
        (lambda tok: tok.chat([]), "messages must be"),
        (lambda tok: tok.chat(USER[0]), "messages must be"),
        (lambda tok: tok.chat(USER, tools=[print]), "JSON schemas"),
    ],
)
def test_bad_input(tmp_path, call, cause):
    with pytest.raises(cj.CombsError, match=cause):
        call(make(tmp_path, chat_template=SIMPLE))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer.json": "{}"}, "not a valid tokenizer"),
        ({"tokenizer.json": "version https://git-lfs.github.com/spec/v1"}, "Git LFS"),
        ({"tokenizer_config.json": {"chat_template": [{}]}}, "malformed"),
        ({"tokenizer_config.json": {"chat_template": 5}}, "malformed"),
        ({"tokenizer_config.json": {"added_tokens_decoder": {"x": 1}}}, "malformed"),
    ],
)
def test_bad_files(tmp_path, files, cause):
    with pytest.raises(cj.CombsError, match=r"no tokenizer\.json"):
        cj.load_tokenizer(tmp_path)
    with pytest.raises(cj.CombsError, match=cause):
        make(tmp_path, files=files)


@pytest.mark.parametrize(
    "template", [None, RICH, [{"name": name, "template": name} for name in ("default", "tool_use")]]
)
def test_a_written_tokenizer_reads_back(tmp_path, template):
    tok, copy = make(tmp_path, chat_template=template, image_token="<extra>"), tmp_path / "copy"
    copy.mkdir()
    write_tokenizer(tok, copy)
    again = cj.load_tokenizer(copy)
    assert (again.special_tokens, again.chat_templates) == (tok.special_tokens, tok.chat_templates)
    assert again.backend.to_str() == tok.backend.to_str()
    assert_same_tokens(tok, theirs(copy))
    if template:
        assert theirs(copy).apply_chat_template(USER, add_generation_prompt=True)["input_ids"] == tok.chat(USER)
