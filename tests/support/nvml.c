/* A stand-in for libnvidia-ml.so.1, which plays the hardware beneath the real nvidia-smi. Variables describe it:

   DRIVER, GPUS        the driver's version, and the number of GPUs
   ECC_ERRORS          the last GPU's uncorrected errors
   SLICES              if it is set, MIG is on, and each GPU has so many instances
   FAILING, ERROR      the calls that fail, by the names below or `every`, and the nvmlReturn_t that they give.
                       Of the calls about a GPU, only the last GPU's fail. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6 };
enum { FIRST_GPU = 0x1000, FIRST_SLICE = 0x2000, HANDLES_END = 0x3000, MOST_SLICES = 7 };

typedef uintptr_t Device;
typedef struct { uint64_t total, free, used; } Memory;
typedef struct { uint32_t version; uint64_t total, reserved, free, used; } Memory2;
typedef struct { char legacy_id[16]; uint32_t domain, bus, device, pci_id, subsystem; char id[32]; } Pci;
typedef struct { uint32_t processors, engines[5], gpu_slices, compute_slices; uint64_t memory_mib; } Attributes;

static const uint64_t TOTAL = 81559ULL << 20, USED = 5ULL << 20;

static const char *setting(const char *name) { return getenv(name) ? getenv(name) : ""; }
static int is_slice(Device device) { return device >= FIRST_SLICE; }
static int is_last(Device device) { return device == FIRST_GPU + (Device)atoi(setting("GPUS")) - 1; }
static int outcome(const char *call) { return strstr(setting("FAILING"), call) ? atoi(setting("ERROR")) : SUCCESS; }
static int outcome_on(Device device, const char *call) {
  return !is_last(device) ? SUCCESS : outcome("every") ? outcome("every") : outcome(call);
}

int nvmlInit_v2(void) { return outcome("init"); }
int nvmlInitWithFlags(unsigned flags) { return outcome("init"); }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
  snprintf(text, size, "%s", setting("DRIVER"));
  return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = atoi(setting("GPUS"));
  return outcome("count");
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
  *device = FIRST_GPU + index;
  return is_last(*device) ? outcome("handle") : SUCCESS;
}

int nvmlDeviceGetIndex(Device device, unsigned *index) {
  *index = device - (is_slice(device) ? FIRST_SLICE : FIRST_GPU);
  return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(Device device, Pci *pci) {
  *pci = (Pci){.bus = 0x20 + device - FIRST_GPU};
  snprintf(pci->legacy_id, sizeof pci->legacy_id, "0000:%02X:00.0", pci->bus & 0xff);
  snprintf(pci->id, sizeof pci->id, "00000000:%02X:00.0", pci->bus);
  return SUCCESS;
}

int nvmlDeviceGetName(Device device, char *text, unsigned size) {
  snprintf(text, size, "NVIDIA A100-SXM4-80GB%s", is_slice(device) ? " MIG 1g.10gb" : "");
  return outcome_on(device, "name");
}

int nvmlDeviceGetUUID(Device device, char *text, unsigned size) {
  snprintf(text, size, "%s-00000000-0000-0000-0000-%012lx", is_slice(device) ? "MIG" : "GPU", (unsigned long)device);
  return outcome_on(device, "uuid");
}

int nvmlDeviceGetVbiosVersion(Device device, char *text, unsigned size) {
  snprintf(text, size, "92.00.45.00.03");
  return outcome_on(device, "vbios");
}

int nvmlDeviceGetCudaComputeCapability(Device device, int *major, int *minor) {
  *major = 8, *minor = 0;
  return outcome_on(device, "capability");
}

int nvmlDeviceGetMemoryInfo(Device device, Memory *memory) {
  *memory = (Memory){TOTAL, TOTAL - USED, USED};
  return outcome_on(device, "memory");
}

int nvmlDeviceGetMemoryInfo_v2(Device device, Memory2 *memory) {
  *memory = (Memory2){memory->version, TOTAL, 0, TOTAL - USED, USED};
  return outcome_on(device, "memory");
}

int nvmlDeviceGetTemperature(Device device, int sensor, unsigned *celsius) {
  *celsius = 35;
  return outcome_on(device, "temperature");
}

int nvmlDeviceGetUtilizationRates(Device device, unsigned percent[2]) {
  percent[0] = 42, percent[1] = 7;
  return outcome_on(device, "utilization");
}

int nvmlDeviceGetPowerUsage(Device device, unsigned *milliwatts) {
  *milliwatts = 61500;
  return outcome_on(device, "power");
}

int nvmlDeviceGetEccMode(Device device, int *current, int *pending) {
  *current = *pending = 1;
  return outcome_on(device, "ecc");
}

int nvmlDeviceGetTotalEccErrors(Device device, int is_uncorrected, int is_aggregate, uint64_t *count) {
  *count = is_uncorrected && is_last(device) ? atoi(setting("ECC_ERRORS")) : 0;
  return outcome_on(device, "ecc");
}

int nvmlDeviceGetMigMode(Device device, unsigned *current, unsigned *pending) {
  *current = *pending = getenv("SLICES") != NULL;
  return outcome_on(device, "mig");
}

int nvmlDeviceGetMaxMigDeviceCount(Device device, unsigned *count) {
  *count = MOST_SLICES;
  return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device device, unsigned index, Device *slice) {
  *slice = FIRST_SLICE + index;
  return (int)index < atoi(setting("SLICES")) ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetAttributes_v2(Device slice, Attributes *attributes) {
  *attributes = (Attributes){.processors = 14, .gpu_slices = 1, .compute_slices = 1, .memory_mib = 9728};
  return SUCCESS;
}

/* nvidia-smi also calls private functions, through a table that starts with its own size in bytes. */
enum { TABLE_SLOTS = 512, SLOT_OF_GET_HANDLE = 81 };

static int private_function(Device device) { return device >= FIRST_GPU && device < HANDLES_END ? NOT_SUPPORTED : SUCCESS; }

int nvmlInternalGetExportTable(void **answer, const void *which) {
  static void *table[TABLE_SLOTS] = {(void *)sizeof table};
  for (int slot = 1; slot < TABLE_SLOTS; slot++) table[slot] = private_function;
  table[SLOT_OF_GET_HANDLE] = nvmlDeviceGetHandleByIndex_v2;
  *answer = table;
  return SUCCESS;
}
