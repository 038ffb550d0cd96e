"""Drives a deployment over REST and gRPC, with every task that its tenants' models offer.

    locust -f loadtests/locustfile.py --host http://127.0.0.1:8000 --grpc-target 127.0.0.1:8001

Unless told otherwise it aims at loopback, runs headless and stops after a minute. It imports nothing else
from `loadtests`, so that it can be copied to wherever the load should come from.
"""

import itertools
import json
import random
from collections.abc import Callable
from time import perf_counter
from typing import Any

import gevent
import grpc
import grpc.experimental.gevent
from locust import FastHttpUser, User, events, task
from locust.env import Environment
from locust.exception import StopUser

from loramux.v1 import inference_pb2 as messages
from loramux.v1.inference_pb2_grpc import InferenceServiceStub

grpc.experimental.gevent.init_gevent()

TIMEOUT_SECONDS = 30
NEW_TOKENS = 16
TEXTS = (
    "I still have not received my new card.",
    "Why was I charged a fee for this transfer?",
    "Maria Silva flew from Lisbon to Toronto for Siemens.",
    "Can I top up my account with cash?",
    "The payment to Northwind in Oslo has been pending since Monday.",
)
# Of a user's requests. Each goes to a model chosen evenly among those that offer the task.
TASK_WEIGHTS = {"text-classification": 5, "token-classification": 2, "fill-mask": 2, "text-generation": 1}

request_numbers = itertools.count(1)


@events.init_command_line_parser.add_listener
def add_arguments(parser: Any) -> None:
    parser.add_argument("--grpc-target", default="127.0.0.1:8001", help="host:port of the gRPC listener")
    parser.add_argument("--grpc-tls", action="store_true", help="use TLS for gRPC")
    parser.add_argument(
        "--keys",
        default="",
        env_var="LOCUST_KEYS",
        is_secret=True,
        help="API keys, one for each tenant, separated by commas",
    )
    parser.add_argument("--max-requests", type=int, default=100_000, help="of each Locust process")
    parser.set_defaults(headless=True, run_time=60, num_users=16, spawn_rate=16, web_host="127.0.0.1")


@events.request.add_listener
def count_request(context: dict[str, Any], **_: Any) -> None:
    environment: Environment = context["environment"]
    if next(request_numbers) == environment.parsed_options.max_requests:
        gevent.spawn(environment.runner.quit)


class Caller(User):
    """One tenant's client. Users of each protocol take the keys in turn."""

    abstract = True
    host = "http://127.0.0.1:8000"
    turns: "itertools.count[int]"

    def context(self) -> dict[str, Any]:
        return {"environment": self.environment}

    def on_start(self) -> None:
        keys = self.environment.parsed_options.keys.split(",")
        key = keys[next(self.turns) % len(keys)].strip()
        self.credentials = {"authorization": f"Bearer {key}"} if key else {}
        self.models: dict[str, list[str]] = {}  # by task
        for model, tasks in self.list_models():
            for name in TASK_WEIGHTS.keys() & tasks:
                self.models.setdefault(name, []).append(model)
        if not self.models:
            raise StopUser

    @task
    def ask(self) -> None:
        [name] = random.choices(list(self.models), [TASK_WEIGHTS[name] for name in self.models])
        text = random.choice(TEXTS)
        if name == "fill-mask":
            text = f"{text.rsplit(' ', 1)[0]} [MASK]."
        self.send(name, random.choice(self.models[name]), text)

    def list_models(self) -> list[tuple[str, list[str]]]:
        raise NotImplementedError

    def send(self, name: str, model: str, text: str) -> None:
        raise NotImplementedError


class RestCaller(Caller, FastHttpUser):
    network_timeout = connection_timeout = TIMEOUT_SECONDS
    insecure = False  # Locust's default would send keys to a server whose certificate is unchecked
    turns = itertools.count()

    def list_models(self) -> list[tuple[str, list[str]]]:
        response = self.client.get("/v1/models", name="models", headers=dict(self.credentials))
        models = response.json()["data"] if response.status_code == 200 else []
        return [(model["id"], model["tasks"]) for model in models]

    def send(self, name: str, model: str, text: str) -> None:
        streamed = name == "text-generation"
        body = {"inputs": text} | (
            {"parameters": {"max_new_tokens": NEW_TOKENS}, "stream": True} if streamed else {}
        )
        with self.client.post(
            f"/v1/models/{model}/{name}",
            name=name,
            json=body,
            headers=dict(self.credentials),
            catch_response=True,
        ) as response:
            if response.status_code != 200:
                return  # Locust counts it as failed
            if streamed:  # a stream that breaks off has already sent its 200
                whole = json.loads(response.text.rpartition("\ndata:")[2].removeprefix("data:")).get(
                    "details"
                )
            elif name == "token-classification":
                whole = all(item["word"] == text[item["start"] : item["end"]] for item in response.json())
            else:
                whole = response.json()[0]
            if not whole:
                response.failure("The answer is incomplete.")


class GrpcCaller(Caller):
    turns = itertools.count()

    def on_start(self) -> None:
        options = self.environment.parsed_options
        if options.grpc_tls:
            self.channel = grpc.secure_channel(options.grpc_target, grpc.ssl_channel_credentials())
        else:
            self.channel = grpc.insecure_channel(options.grpc_target)
        self.stub = InferenceServiceStub(self.channel)
        super().on_start()

    def on_stop(self) -> None:
        self.channel.close()

    def list_models(self) -> list[tuple[str, list[str]]]:
        models = self.timed(
            "models", lambda **call: self.stub.ListModels(messages.ListModelsRequest(), **call).models
        )
        return [(model.id, list(model.tasks)) for model in models or []]

    def send(self, name: str, model: str, text: str) -> None:
        def results(**call: Any) -> Any:
            if name == "text-generation":
                request = messages.GenerateStreamRequest(model=model, prompt=text, max_new_tokens=NEW_TOKENS)
                parts = self.stub.GenerateStream(request, **call)
                return [result for part in parts for result in part.results if result.finish_reason]
            method, request_type = {
                "text-classification": (self.stub.Classify, messages.ClassifyRequest),
                "token-classification": (self.stub.TagTokens, messages.TagTokensRequest),
                "fill-mask": (self.stub.FillMask, messages.FillMaskRequest),
            }[name]
            return method(request_type(model=model, texts=[text]), **call).results

        self.timed(name, results)

    def timed(self, name: str, call: Callable[..., Any]) -> Any:
        """Makes a call, which should give something that is not empty, and tells Locust how it went."""
        started, answer = perf_counter(), None
        try:
            answer = call(metadata=tuple(self.credentials.items()), timeout=TIMEOUT_SECONDS)
            problem = None if answer else "The answer is incomplete."
        except grpc.RpcError as error:
            problem = f"{error.code().name}: {error.details()}"
        self.environment.events.request.fire(
            request_type="gRPC",
            name=name,
            response_time=1000 * (perf_counter() - started),
            response_length=0,
            exception=problem and RuntimeError(problem),
            context=self.context(),
        )
        return answer
