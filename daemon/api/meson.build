api_needs = [common, proto, engine, hub, text, chat, group, utf8proc, libevent_http, libcrypto]
api = declare_dependency(
  link_with: static_library('api',
    'chat_json.c', 'draft_model.c', 'generation.c', 'json_in.c', 'json_out.c', 'methods.c',
    'metrics.c', 'pool.c',
    'prompt.c', 'rpc.c', 'sample.c', 'scores.c', 'served_model.c', 'recovery.c', 'service.c', 'settings.c', 'setup.c',
    'control/digest.c', 'control/methods.c', 'control/queue.c', 'control/restore.c',
    'control/sleep.c',
    'control/trainer.c', 'control/update.c', 'control/weights.c',
    'http/admission.c', 'http/control.c', 'http/control_requests.c',
    'http/errors.c', 'http/exchange.c', 'http/experts.c', 'http/generate.c', 'http/logprobs.c',
    'http/reader.c', 'http/reply.c', 'http/request.c', 'http/routes.c', 'http/server.c', 'http/socket.c',
    'http/task.c', 'http/tokenize.c',
    dependencies: api_needs,
  ),
  dependencies: api_needs,
)
