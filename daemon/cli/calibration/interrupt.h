// Lets a command that has things to clear up end in its own time after Ctrl-C.
#pragma once

#include "common/status.h"

// From now on SIGINT, SIGTERM and SIGHUP only break off a read, and are noted.
void interrupt_catch(void);

// Fails with CODE_CANCELLED once one has come.
bool interrupt_check(Error *err);
