"""Tasks are converted by field name, so a name that differs between their definitions must fail here."""

import dataclasses
from typing import get_args

import pytest

from loramux import tasks
from loramux.api.tasks import TASKS as BY_NAME
from loramux.api.tasks import single_pass
from loramux.cli.tasks import TASKS, TaskName
from loramux.errors import InvalidInput
from loramux.parameters import GenerationParameters
from loramux.v1 import inference_pb2

METHODS = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].methods_by_name


def names(parameters):
    return {field.name for field in dataclasses.fields(parameters)}


def test_the_engine_the_api_and_the_command_line_have_the_same_tasks():
    listed = {name for name, task in tasks.registry().items() if not hasattr(task, "UNLISTED")}
    assert listed == set(BY_NAME) == set(TASKS) == set(get_args(TaskName))


@pytest.mark.parametrize("task", single_pass.TASKS, ids=lambda task: task.name)
def test_a_request_message_has_exactly_the_tasks_parameters(task):
    fields = set(METHODS[task.rpc].input_type.fields_by_name) - {"model", "texts", "text_pairs", "contexts"}
    assert fields == names(task.request.parameters_class)


def test_generation_fields_are_read_by_name_or_translated():
    fields = set(inference_pb2.GenerationParameters.DESCRIPTOR.fields_by_name)
    assert fields - names(GenerationParameters) == {"details", "top_n_tokens", "decoder_input_details"}


@pytest.mark.parametrize(
    ("name", "options", "fields"),
    [
        (
            "fill-mask",
            {"targets": "cat", "truncation": "only_first"},
            {"targets": ["cat"], "truncation": True},
        ),
        (
            "text-classification",
            {"truncation": True, "top_k": None},
            {"truncation": "TRUNCATION_LONGEST_FIRST"},
        ),
        ("token-classification", {"ignore_labels": [], "stride": 0}, {"ignore_labels": {}, "stride": 0}),
        ("zero-shot-classification", {"candidate_labels": "a, b"}, {"candidate_labels": ["a", "b"]}),
        ("feature-extraction", {"normalize": False}, {"normalize": False}),
        ("translation", {"prefix": "", "tgt_lang": "de"}, {"prefix": "", "tgt_lang": "de"}),
    ],
)
def test_json_and_protobuf_give_the_same_work(name, options, fields):
    task = BY_NAME[name]
    message = getattr(inference_pb2, f"{task.rpc}Request")(texts=["text"], **fields)
    work = task.request.parse({"inputs": "text", "parameters": options}).work()
    assert work == task.rpc_work(message)
    assert name == "zero-shot-classification" or work != task.request.parse({"inputs": "text"}).work()


def test_a_required_list_that_is_empty_in_a_message_is_refused_by_name():
    with pytest.raises(InvalidInput, match="candidate_labels"):
        BY_NAME["zero-shot-classification"].rpc_work(inference_pb2.ClassifyZeroShotRequest(texts=["text"]))
