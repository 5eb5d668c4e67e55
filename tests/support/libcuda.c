/* A stand-in for NVIDIA's libcuda, with the same signatures. Its answers are in the file `answers` beside it:
   cuInit's error (-1 to hang, -2 to crash), the version, the number of devices, and their compute capability. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };

static int error, version, devices, major, minor, is_initialised;

int cuInit(unsigned int flags) {
  Dl_info library;
  char path[4096];
  dladdr((void *)cuInit, &library);
  snprintf(path, sizeof path, "%.*s/answers", (int)(strrchr(library.dli_fname, '/') - library.dli_fname), library.dli_fname);
  FILE *answers = fopen(path, "r");
  if (flags || !answers || fscanf(answers, "%d %d %d %d.%d", &error, &version, &devices, &major, &minor) != 5)
    return INVALID_VALUE;
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (error == -1) pause();
  if (error == -2) _exit(139);
  if (!error && visible && !*visible) return NO_DEVICE;
  is_initialised = !error;
  return error;
}

int cuDriverGetVersion(int *answer) {
  *answer = version;
  return 0;
}

int cuDeviceGetCount(int *answer) {
  *answer = devices;
  return is_initialised ? 0 : NOT_INITIALIZED;
}

int cuDeviceGetAttribute(int *answer, int attribute, int device) {
  if (device < 0 || device >= devices) return INVALID_DEVICE;
  *answer = attribute == 75 ? major : minor;
  return attribute == 75 || attribute == 76 ? 0 : INVALID_VALUE;
}
