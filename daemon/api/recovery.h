// Decides whether and when ranks that have failed are started again.
#pragma once

#include "daemon/api/service.h"

// Abandons the ranks, and holds all requests and commands for new ones. Or else it returns false,
// and `cause` may then say why.
bool recovery_begin(Service *service, Error *cause);

// Seconds to wait once the old ranks are gone. It grows while launches fail, so that the restarts
// outlast a broken link or a node's reboot.
double recovery_delay(const Service *service);

bool recovery_launch(Service *service, Error *err);

// Whether the new ranks can take the steps that the engine plans.
bool recovery_check_sizes(const Service *service, Error *err);
