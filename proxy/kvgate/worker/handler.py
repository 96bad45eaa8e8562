"""A request's life, from top to bottom: route, auth, parse and cost. `forwarding` has the rest.

A client that hangs up cancels its handler wherever it is waiting. Everything that a request holds
(room for its body, its place in the scheduler, its connection) is therefore held by a `with` block,
or under its ticket, which is closed however the request ends.
"""

from dataclasses import replace
from functools import partial
from time import monotonic

from aiohttp import web

from kvgate.coordinator.desk import Desk
from kvgate.limits.tenants import LimitCheck
from kvgate.protocol.dialect import Dialect
from kvgate.protocol.errors import EngineError, GateError
from kvgate.protocol.refusals import unknown_model
from kvgate.routes.table import MODELS, Handling, Route, find_route
from kvgate.telemetry.log import printable
from kvgate.telemetry.tracing import span_starter
from kvgate.tokenize.estimator import Estimator
from kvgate.transport.errors import ClientGone
from kvgate.transport.relay import Relay
from kvgate.worker.body import Intake
from kvgate.worker.connections import Connections
from kvgate.worker.context import RequestContext
from kvgate.worker.deadline import in_time
from kvgate.worker.errors import as_gate_error, error_response
from kvgate.worker.fleet import WorkerFleet
from kvgate.worker.forwarding import Forwarder
from kvgate.worker.keys import Accounts, BackendKeys
from kvgate.worker.origins import Origins
from kvgate.worker.passthrough import Passthrough
from kvgate.worker.pricing import LateCount, Pricer
from kvgate.worker.stored import StoredResponses
from kvgate_policies.cost import Cost
from kvgate_policies.decisions import Reason
from kvgate_policies.request import Outcome, Request


class Handler:
    def __init__(
        self,
        *,
        desk: Desk,
        accounts: Accounts,
        intake: Intake,
        fleet: WorkerFleet,
        estimator: Estimator,
        stored: StoredResponses,
        origins: Origins,
        connections: Connections,
        forwarder: Forwarder,
    ) -> None:
        self.accounts = accounts
        self.observing = False
        """Under the `observe` policy, what the gate would refuse is left to the engine to judge."""
        self.opened_routes: dict[tuple[str, str], Route] = {}
        self._intake = intake
        self._fleet = fleet
        self._desk = desk
        self._estimator = estimator
        self._stored = stored
        self._connections = connections
        self._forwarder = forwarder
        self._backend_keys = BackendKeys()
        self._pricer = Pricer(estimator, connections, desk)
        self._origins = origins
        self._start_span = span_starter()
        self._passthrough = Passthrough(
            desk, fleet, connections, estimator, stored, self._backend_keys, origins
        )

    async def handle(self, http: web.BaseRequest, *, refusal: GateError | None = None) -> web.StreamResponse:
        """Answer a request, with `refusal` if the gate has no room for it at all."""
        if (route := _route_of(http, self.opened_routes)) is None:
            return _no_such_route(http)
        try:
            relay = Relay(http, self._connections.timeouts)
        except ClientGone:
            return web.Response()
        context = RequestContext(http, route, relay, key_is_ours=self.accounts.holds_keys)
        context.cors_headers = self._origins.headers_for(http)
        if self._start_span and route.name:
            context.record.span = self._start_span(context.record.traceparent)
        try:
            if refusal is not None:
                raise refusal
            return await self._serve(context)
        except ClientGone:
            return web.Response()
        except Exception as error:
            return await self._answer_error(context, as_gate_error(error))
        finally:
            context.record.duration_s = monotonic() - context.arrived_s
            context.when_over(
                partial(self._desk.close, context.ticket, context.record if route.name else None)
            )

    async def _serve(self, context: RequestContext) -> web.StreamResponse:
        if context.http.method == "OPTIONS":  # A browser's preflight has no key, and the engine sets CORS.
            return await self._passthrough.forward(context)
        await in_time(context, self._authenticate(context))
        if context.route is MODELS and (len(self._fleet.backends) > 1 or context.account.models is not None):
            return await self._passthrough.list_models(context)

        with self._intake.upload(context.http) as upload:
            context.body = await upload.read()
            if context.route.handling is not Handling.SCHEDULED:
                return await self._passthrough.forward(context)
            await in_time(context, upload.wait_to_parse())
            try:
                await in_time(context, self._parse(context))
            except GateError:
                if not self.observing or context.account.models is not None:
                    raise
                return await self._passthrough.forward(context)
            await in_time(context, self._check_access(context))
            estimate = self._pricer.estimate(context)
            await self._limit_request(context)
            request, count_later = await self._price(context, estimate)

        await self._limit_tokens(context, request.cost)
        try:
            if count_later is not None:
                return await self._forwarder.forward_while_counting(context, request, count_later)
            return await self._forwarder.forward(context, request)
        except GateError as error:
            if error.code != Reason.MODEL_GONE or context.merged:
                raise
        return await self._forward_afresh(context)

    async def _forward_afresh(self, context: RequestContext) -> web.StreamResponse:
        """Its backend came back with another model, so it gets what a new request would."""
        await self._parse(context)
        await self._check_access(context)
        request = context.scheduler_request(await self._pricer.count(context), context.body)
        return await self._forwarder.forward(context, request)

    async def _authenticate(self, context: RequestContext) -> None:
        headers, record = context.http.headers, context.record
        context.account = self.accounts.identify(headers)
        # Where backends serve different models, the body must first say which of them may see the key.
        if not context.key_is_ours and (self._fleet.is_uniform or context.authorization is None):
            await self._backend_keys.require(context.authorization, self._fleet.backends.values())
        record.tenant, record.key_id = context.account.tenant.name, context.account.key_id
        record.priority = context.account.priority_for(headers.get("x-priority"), lenient=self.observing)

    async def _parse(self, context: RequestContext) -> None:
        """Work out what is asked of which model."""
        parsed = context.parsed = await self._estimator.read(context.route, context.body)
        context.record.asked_model = printable(parsed.model or "")
        context.note_session()
        if self._keys_may_differ(context) and (locked := self._fleet.awaiting_key(parsed.model)):
            # A backend that wants a key lists its models only once a client's key has opened it.
            await self._backend_keys.accepting(context.authorization, locked)
        context.require_allowed((parsed.model, *parsed.named_adapters))
        context.model = await self._fleet.find_model(parsed.model)
        if not context.account.may_use(context.model.name):
            raise unknown_model(parsed.model or "")
        if context.route.parse_on_sglang and not context.model.is_vllm:
            context.route = replace(context.route, parse=context.route.parse_on_sglang)
            context.parsed = await self._estimator.read(context.route, context.body)
        context.record.model, context.record.streamed = context.model.name, parsed.streamed

    async def _check_access(self, context: RequestContext) -> None:
        """To its priority, its model, and the stored response that it continues."""
        parsed, model = context.parsed, context.model
        if context.key_is_ours:
            context.zero_body_priority()
        elif self._keys_may_differ(context):  # A key for one model is no key for another.
            await self._backend_keys.require(context.authorization, self._fleet.serving(model.name))
        if parsed.previous_response_id:
            owner = await self._stored.locate(
                context, parsed.previous_response_id, self._fleet.serving(model.name)
            )
            context.pinned_to = owner.name if owner else None

    def _keys_may_differ(self, context: RequestContext) -> bool:
        return not context.key_is_ours and len(self._fleet.backends) > 1

    async def _limit_request(self, context: RequestContext) -> None:
        if any((tenant := context.account.tenant).limits):
            self._obey(context, await self._desk.enter_request(context.ticket, tenant))

    async def _limit_tokens(self, context: RequestContext, cost: Cost) -> None:
        if context.account.tenant.limits.tokens_per_minute is not None:
            self._obey(context, await self._desk.enter_tokens(context.ticket, cost))

    def _obey(self, context: RequestContext, verdict: LimitCheck) -> None:
        context.limit_headers = verdict.headers
        if verdict.refusal is not None:
            if not self.observing:
                raise GateError.from_refusal(verdict.refusal)
            context.record.would = verdict.refusal.reason

    async def _price(
        self, context: RequestContext, estimate: Cost | None
    ) -> tuple[Request, LateCount | None]:
        """With its exact cost, or with an upper bound and the means to get that later."""
        if estimate is not None:
            request = context.scheduler_request(estimate, context.body)
            if estimate.exact:
                return request, None
            has_token_limit = request.tenant.limits.tokens_per_minute is not None
            if not has_token_limit and await self._forwarder.can_start_uncounted(request):
                return request, partial(self._pricer.count, context)
        cost, count_later = await in_time(context, self._pricer.count_or_defer(context))
        return context.scheduler_request(cost, context.body), count_later

    async def _answer_error(self, context: RequestContext, error: GateError) -> web.StreamResponse:
        record, relay, dialect = context.record, context.relay, context.route.dialect
        if isinstance(error, EngineError):
            record.status = error.status
        elif error.status in (500, 502, 504) or (relay.started and error.code == Reason.SHUTTING_DOWN):
            record.outcome, record.failure_code = Outcome.FAILED, error.code
        else:
            record.refusal_code = error.code
            record.retry_after_s, record.congestion = error.told_wait_s, error.congestion
        if record.refusal_code or not relay.started:
            record.status = error.status
        if relay.started:
            return await relay.fail(error.event(dialect))
        return error_response(context.http, error, dialect, context.own_headers())


def _route_of(http: web.BaseRequest, opened: dict[tuple[str, str], Route]) -> Route | None:
    path, is_preflight = http.rel_url.raw_path, http.method == "OPTIONS"
    method = http.headers.get("Access-Control-Request-Method", "") if is_preflight else http.method
    route = find_route(method, path) or opened.get((method, path))
    return Route("OPTIONS", path, Handling.PASS) if route and is_preflight else route


def _no_such_route(http: web.BaseRequest) -> web.Response:
    if find_route(http.method, path := http.rel_url.raw_path.rstrip("/")):  # vLLM redirects these too.
        return web.Response(
            status=307, headers={"Location": str(http.rel_url.with_path(path, keep_query=True))}
        )
    message = "The gate does not serve this route. Its operator can open it with routes.pass_through."
    return error_response(http, GateError(404, "route_closed", message), Dialect.OPENAI)
