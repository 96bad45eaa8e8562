"""An OTLP receiver on loopback, over HTTP and gRPC."""

from contextlib import asynccontextmanager

import grpc
from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


class Collector:
    def __init__(self):
        self.urls, self.batches = {}, []

    @property
    def spans(self):
        resources = (each for batch in self.batches for each in batch.resource_spans)
        return [span for each in resources for scope in each.scope_spans for span in scope.spans]

    def variables(self, protocol="http/protobuf"):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.urls[protocol],
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "20",
        }

    async def Export(self, batch, context):
        self.batches.append(batch)
        return messages.ExportTraceServiceResponse()

    async def post(self, request):
        self.batches.append(messages.ExportTraceServiceRequest.FromString(await request.read()))
        return web.Response(content_type="application/x-protobuf")


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


@asynccontextmanager
async def running_collector():
    collector, app, over_grpc = Collector(), web.Application(), grpc.aio.server()
    app.router.add_post("/v1/traces", collector.post)
    service.add_TraceServiceServicer_to_server(collector, over_grpc)
    collector.urls["grpc"] = f"http://127.0.0.1:{over_grpc.add_insecure_port('127.0.0.1:0')}"
    await over_grpc.start()
    try:
        async with TestServer(app) as over_http:
            collector.urls["http/protobuf"] = f"http://127.0.0.1:{over_http.port}"
            yield collector
    finally:
        await over_grpc.stop(None)
