// The subcommands of `rouse`. Each gets its own name as argv[0], and returns the exit status.
#pragma once

int command_serve(int argc, char **argv);
int command_inspect(int argc, char **argv);
int command_doctor(int argc, char **argv);
int command_calibrate(int argc, char **argv);
int command_compare(int argc, char **argv);
int command_generate(int argc, char **argv);
int command_chat(int argc, char **argv);
int command_status(int argc, char **argv);
int command_stop(int argc, char **argv);
int command_keygen(int argc, char **argv);
int command_bench(int argc, char **argv);
int command_sleep(int argc, char **argv);
int command_wake(int argc, char **argv);
int command_reload(int argc, char **argv);
int command_pause(int argc, char **argv);
int command_resume(int argc, char **argv);
int command_digest(int argc, char **argv);
