// What CUDA and NCCL tell before any GPU is opened.
#pragma once

#include <stdbool.h>

typedef struct {
    char text[32]; // such as "0000:3B:00.0"; empty if it is not known
} PciAddress;

PciAddress gpu_address(int gpu);

// As the libraries count: 12040 is CUDA 12.4, and 22105 is NCCL 2.21.5.
typedef struct {
    int driver; // the newest CUDA that it runs, or 0 if there is none
    int cuda, nccl_of_build, nccl;
} GpuVersions;

// False in a build without CUDA.
bool gpu_versions(GpuVersions *versions);
