"""Reads the code out of the documentation, so that tests run what readers see."""

import re


def python_blocks(text):
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
