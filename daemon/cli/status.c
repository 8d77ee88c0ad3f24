// rouse status and rouse stop.
#include <inttypes.h>
#include <stdio.h>

#include "common/log.h"
#include "daemon/cli/client.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/lifecycle.h"
#include "daemon/cli/proto_json.h"

static const char *or_unknown(const char *text) {
    return text ? text : "?";
}

static void print_status(const Rouse__StatusReply *status) {
    const ProtobufCEnumValue *state =
        protobuf_c_enum_descriptor_get_value(&rouse__state__descriptor, status->state);
    printf("state     %s (version %s, pid %u)\n", state ? state->name : "?",
           or_unknown(status->version), status->pid);
    printf("model     %s\n", or_unknown(status->model));
    if (status->http_url)
        printf("HTTP      %s\n", status->http_url);
    if (status->lifecycle)
        print_lifecycle(status->lifecycle);
    if (status->has_total_blocks) {
        printf("context   %u tokens, in %s\n", status->max_model_len, or_unknown(status->dtype));
        printf("sequences %u running, %u waiting\n", status->running, status->waiting);
        printf("blocks    %u of %u in use, of %u tokens each\n", status->used_blocks,
               status->total_blocks, status->block_size);
        if (status->has_total_state_records)
            printf("records   %u of %u in use, and %u snapshots of recurrent state\n",
                   status->used_state_records, status->total_state_records,
                   status->state_snapshots);
        printf("tokens    %" PRIu64 " of prompts (%" PRIu64 " cached), %" PRIu64 " generated\n",
               status->prompt_tokens, status->cached_tokens, status->generated_tokens);
        printf("steps     %" PRIu64 ", with %" PRIu64 " preemptions\n", status->steps,
               status->preemptions);
    }
    for (size_t i = 0; i < status->n_ranks; i++) {
        const Rouse__Rank *rank = status->ranks[i];
        printf("rank %-4u pid %u on %s", rank->rank, rank->pid, or_unknown(rank->host));
        if (rank->device)
            printf(", %s (%s), %s of weights, %s of cache", rank->device,
                   or_unknown(rank->description), byte_size(rank->weight_bytes).text,
                   byte_size(rank->cache_bytes).text);
        putchar('\n');
    }
    if (status->lifecycle)
        warn_of_missing_weights(status->lifecycle);
}

int command_status(int argc, char **argv) {
    Client client = {0};
    bool json = false;
    const Flag flags[] = {CLIENT_FLAGS(&client),
                          {"json", FLAG_SWITCH, &json, NULL, "print the StatusReply as JSON"},
                          {0}};
    flags_parse(&(Command){"status [FLAGS]", "Shows a server's state and its ranks.", flags}, argc,
                argv);

    Error err;
    Rouse__StatusReply *status =
        client_connect(&client, &err) ? client_status(&client, &err) : NULL;
    const bool ok = status != NULL;
    if (ok && json)
        print_as_json(&status->base);
    else if (ok)
        print_status(status);
    wire_free(status);
    return client_finish(&client, ok, &err);
}

int command_stop(int argc, char **argv) {
    Client client = {0};
    bool now = false;
    const Flag flags[] = {
        CLIENT_FLAGS(&client),
        {"now", FLAG_SWITCH, &now, NULL, "fail the open requests instead of waiting for them"},
        {0}};
    flags_parse(
        &(Command){"stop [FLAGS]", "Stops a server, and returns when its ranks are gone.", flags},
        argc, argv);

    Rouse__ShutdownRequest request = ROUSE__SHUTDOWN_REQUEST__INIT;
    PROTO_SET(&request, now, now);
    Error err;
    void *reply = NULL;
    if (client_connect(&client, &err))
        reply = client_call(&client, METHOD_PATH("Shutdown"), &request.base,
                            &rouse__shutdown_reply__descriptor, &err);
    const bool ok = reply && client_await_close(&client, &err);
    wire_free(reply);
    return client_finish(&client, ok, &err);
}
