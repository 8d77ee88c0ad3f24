// The files that hold keys. No message quotes a line of one.
#pragma once

#include "common/keys.h"

// Adds the key's digest. `text` may have blanks around it.
bool add_api_key(Keys *keys, const char *text, size_t size, Error *err);

// Adds a key for each line, apart from comments. There must be one.
bool read_api_keys(Keys *keys, const char *path, Error *err);

// Certificates are those of CZMQ and pyzmq: NAME.key is public, and NAME.key_secret has both keys.
bool read_secret_key(Key *secret, const char *path, Error *err);

// Adds the keys of a certificate, of several that were joined, or of a folder's *.key files.
bool read_public_keys(Keys *keys, const char *path, Error *err);

// Writes both files or neither, and replaces none.
bool write_certificates(const char *name, const Key *secret, Error *err);
