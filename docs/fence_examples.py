"""For the site's API page: a docstring's `>>>` examples are code, where Markdown sees a quote."""

import re

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            examples = re.compile(r"^>>>.*(\n.+)*", re.M)
            obj.docstring.value = examples.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
