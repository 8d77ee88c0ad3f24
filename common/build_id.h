// The linker's hash of a program, which tells two builds of one version apart.
#pragma once

typedef struct {
    char text[17]; // its first 8 bytes in hexadecimal, or empty if the file has none
} BuildId;

BuildId build_id_of(const char *path);
