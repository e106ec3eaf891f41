"""What a form's fields mean, which needs no server."""

import pytest

from rolleval.flows.prefect_internals import is_generated_name
from rolleval.service import forms
from rolleval.service.watch_file import read_watch

QUICK_RUN = "Run from the Prefect UI with defaults"


@pytest.mark.parametrize(
    ("name", "first_message", "is_generated"),
    [
        ("tiny-llama", "", False),
        ("tiny-llama", "A message of my own", False),
        ("Small-Qwen2.5", "", False),
        ("Practical-Guppy", "", True),
        ("tiny-llama", QUICK_RUN, True),
        ("smiling-swine", None, True),
        ("my try", None, False),
    ],
)
def test_a_typed_name_is_told_from_a_generated_one(name, first_message, is_generated):
    assert is_generated_name(name, first_message) == is_generated


@pytest.mark.parametrize(("given", "rotates"), [({}, True), ({"rotate": False}, False), ({"rotate": True}, True)])
def test_rotation_is_as_in_the_file_unless_the_form_chooses(watch, given, rotates):
    listed = read_watch(watch(rotate=True))
    form = forms.validate_form(forms.EvaluateForm, given, listed)
    assert forms.model_for(form, listed).config.rotate == rotates


def test_the_form_shows_what_the_file_sets_and_fills_in_no_other_value(watch):
    listed = read_watch(watch({"model": "a", "rotate": True}, "b"))
    field = forms.schema_of(forms.EvaluateForm, listed)["properties"]["rotate"]
    assert "That has true for a." in field["description"]
    assert field["enum"] == [True, False]
    assert "default" not in field
    assert "rotate" not in forms.parameters_of(forms.EvaluateForm, listed)
