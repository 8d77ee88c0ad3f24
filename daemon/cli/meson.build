cli_sources = files(
  'access.c', 'batch.c', 'bench.c', 'chat.c', 'client.c', 'control.c', 'flags.c', 'generate.c',
  'inspect.c', 'key_files.c', 'keygen.c', 'joined_reply.c', 'lifecycle.c', 'lines.c', 'main.c', 'proto_from_json.c', 'proto_json.c',
  'request.c', 'request_flags.c', 'serve.c', 'status.c', 'terminal.c', 'vllm_flags.c',
  'doctor.c',
  'calibration/calibrate.c', 'calibration/compare.c', 'calibration/data.c',
  'calibration/divergence.c', 'calibration/draft.c', 'calibration/export.c',
  'calibration/interrupt.c', 'calibration/maxima.c', 'calibration/shards.c', 'calibration/trial.c',
)
