"""The storage schema covers every stored class, and decouples stored keys from attribute names."""

import io
from dataclasses import dataclass, fields, is_dataclass, replace
from types import NoneType
from typing import get_args, get_type_hints

import h5py
import pytest

import ergonet as en
from ergonet.io.results import read_record, write_record
from ergonet.io.schema import ROOT_FIELDS, SCHEMAS, Field, Kind, Schema
from ergonet.model.distributions import Distribution


@dataclass
class Sample:
    step_count: int
    tolerance: float | None = None


STEPS = Field("steps", "step_count", Kind.SCALAR)
TOLERANCE = Field("tol", "tolerance", Kind.SCALAR, is_optional=True, default=1e-8)


@pytest.fixture
def group():
    with h5py.File(io.BytesIO(), "w") as file:
        yield file.create_group("sample")


@pytest.mark.parametrize("record_class", SCHEMAS)
def test_every_attribute_is_stored_or_declared_unstored(record_class):
    schema = SCHEMAS[record_class]
    declared = [field.attribute for field in schema.fields if field.kind is not Kind.DERIVED_ARRAY]
    declared += schema.unstored_attributes
    if schema.network_attribute is not None:
        declared.append(schema.network_attribute)
    assert sorted(declared) == sorted(member.name for member in fields(record_class))
    assert len({field.key for field in schema.fields}) == len(schema.fields)


def test_every_part_of_results_is_stored():
    declared = [field.attribute for field in ROOT_FIELDS] + ["provenance"]
    assert sorted(declared) == sorted(member.name for member in fields(en.Results))


@pytest.mark.parametrize("record_class", SCHEMAS)
def test_a_field_defaults_to_none_exactly_if_its_attribute_may_be_none(record_class):
    annotations = get_type_hints(record_class)
    for field in SCHEMAS[record_class].fields:
        is_nullable = NoneType in get_args(annotations.get(field.attribute))
        assert is_nullable == (field.is_optional and field.default is None), field.attribute


def test_every_nested_class_has_a_schema():
    all_fields = [*ROOT_FIELDS, *(field for schema in SCHEMAS.values() for field in schema.fields)]
    for field in all_fields:
        if field.kind in (Kind.RECORD, Kind.RECORD_TUPLE):
            assert field.record_class in (*SCHEMAS, Distribution), field.key


def test_every_distribution_class_has_a_unique_form():
    forms = [SCHEMAS[cls].form for cls in Distribution.__subclasses__() if is_dataclass(cls)]
    assert None not in forms
    assert len(set(forms)) == len(forms)


def test_values_are_stored_under_their_keys_and_not_their_attribute_names(group, monkeypatch):
    monkeypatch.setitem(SCHEMAS, Sample, Schema((STEPS, TOLERANCE)))
    write_record(group, Sample(3, 0.5))
    assert dict(group.attrs) == {"steps": 3, "tol": 0.5}
    assert read_record(group, Sample) == Sample(3, 0.5)


def test_an_older_file_gets_the_default_of_a_new_optional_field(group, monkeypatch):
    group.attrs["steps"] = 3
    monkeypatch.setitem(SCHEMAS, Sample, Schema((STEPS, TOLERANCE)))
    assert read_record(group, Sample) == Sample(3, 1e-8)
    monkeypatch.setitem(SCHEMAS, Sample, Schema((STEPS, replace(TOLERANCE, is_optional=False))))
    with pytest.raises(KeyError, match="sample/tol is missing"):
        read_record(group, Sample)


def test_none_is_rejected_if_it_would_load_as_another_default(group, monkeypatch):
    monkeypatch.setitem(SCHEMAS, Sample, Schema((STEPS, TOLERANCE)))
    with pytest.raises(KeyError, match="sample/tol is missing"):
        write_record(group, Sample(3, None))
