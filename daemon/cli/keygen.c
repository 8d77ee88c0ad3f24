// rouse keygen: makes a pair of CURVE keys.
#include <stdio.h>
#include <string.h>
#include <zmq.h>

#include "daemon/cli/commands.h"
#include "daemon/cli/flags.h"
#include "daemon/cli/key_files.h"
#include "daemon/cli/terminal.h"

int command_keygen(int argc, char **argv) {
    const char *name = "";
    flags_parse(&(Command){"keygen NAME",
                           "Writes NAME.key_secret, for --rpc-key, and its public half NAME.key.",
                           (const Flag[]){{0}}, &name},
                argc, argv);
    if (!*name || name[strlen(name) - 1] == '/')
        usage_error(argv[0], "which NAME? Give a path without an ending, such as keys/trainer");
    const Key secret = key_random();
    Error err;
    if (!(zmq_has("curve") || FAIL(&err, CODE_UNIMPLEMENTED, "this libzmq has no CURVE")) ||
        !write_certificates(name, &secret, &err)) {
        print_error(&err);
        return EXIT_FAILURE;
    }
    printf("%s.key_secret is for --rpc-key; keep it to yourself.\n"
           "%s.key is for the other end's --rpc-allow or --rpc-server-key.\n",
           name, name);
    return EXIT_SUCCESS;
}
