"""The tokens and the template that `tokenize` gives a corpus with conversations."""

from lmprep.prep.conversations import ROLES

ROLE_TOKENS = [*(f"<|{role}|>" for role in ROLES), "<|end|>"]
DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>' + message['content'] + '<|end|>' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
)
