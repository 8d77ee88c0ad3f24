// The ROUTER socket, against a real peer on loopback.
#include <unistd.h>

#include "common/router.h"
#include "tests/unit/unit.h"

static void note_peer(void *context, Peer *peer, zmq_msg_t *frames, int count) {
    (void)frames, (void)count;
    *(Peer **)context = peer;
}

// The two ends race, so it takes many rounds.
static void closing_returns_while_a_peer_leaves_its_messages_unread(void **state) {
    (void)state;
    struct event_base *loop = event_base_new();
    void *context = zmq_ctx_new();
    for (int round = 0; round < 600; round++) {
        alarm(60); // which turns a hang into a failure
        Peer *peer = NULL;
        Error err;
        Router *router = router_bind(loop, "tcp://127.0.0.1:*", &(Guard){0}, 1024,
                                     (RouterEvents){note_peer, NULL, &peer}, &err);
        assert_ok(router != NULL, &err);
        void *dealer = zmq_socket(context, ZMQ_DEALER);
        socket_set(dealer, ZMQ_LINGER, 0);
        zmq_connect(dealer, router_endpoint(router));
        zmq_send(dealer, "", 0, 0);
        while (!peer)
            event_base_loop(loop, EVLOOP_ONCE);
        zmq_close(dealer);
        for (int i = 0; i < round % 300; i++) {
            router_send(router, peer, NULL, NULL);
            if (i % 97 == round % 97)
                usleep(1);
        }
        router_close(router, 0);
    }
    alarm(0);
    zmq_ctx_term(context);
    event_base_free(loop);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(closing_returns_while_a_peer_leaves_its_messages_unread),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
