// Who the ranks are: whether one belongs in the group, and whether they agree with each other.
#pragma once

#include "common/build_id.h"
#include "daemon/group/group.h"

// That of the worker beside this program, or empty if there is none.
BuildId roll_own_build(void);

// Fails if a rank is of another build, or its job of another size. An empty `build` becomes the
// rank's.
bool roll_check_hello(const Worker__Hello *hello, int ranks, BuildId *build, Error *err);

// Fails unless a rank has read the same checkpoint as rank 0.
bool roll_check_fingerprint(const Group *group, int rank, uint64_t its_own, uint64_t first,
                            Error *err);

// Fails if ranks are on different hosts. The message names two of them.
bool roll_check_one_host(const Group *group, int ranks, Error *err);
