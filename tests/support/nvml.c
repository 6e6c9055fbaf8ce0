/* A stand-in for libnvidia-ml.so.1. Every call reads the machine afresh from the file named by STAND_IN_NVML:
 *
 *   driver VERSION
 *   device PARENT UUID TOTAL USED BUSY MAJOR MIG GPU_INSTANCE COMPUTE_INSTANCE NAME    (PARENT is -1 for a GPU)
 *   process DEVICE PID BYTES
 *   fail CALL DEVICE CODE    (CALL "*" and DEVICE -1 match all; CODE -1 hangs and -2 crashes)
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NOT_LOADED = 9, MOST = 32 };
typedef unsigned long long bytes;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { bytes total, free, used; } Memory;
typedef struct { unsigned version; bytes total, reserved, free, used; } MemoryV2;

static const bytes RESERVED = 400000000;
static char driver[80];
static int count;
static struct {
    int parent, busy, major, mig, gpu_instance, compute_instance, processes;
    bytes total, used;
    char uuid[96], name[96];
    Process process[MOST];
} devices[MOST];

static int enter(const char *call, int device) {
    FILE *file = getenv("STAND_IN_NVML") ? fopen(getenv("STAND_IN_NVML"), "r") : NULL;
    if (!file) return NOT_LOADED;
    char line[400], name[80];
    int result = OK, target, code;
    count = 0;
    while (fgets(line, sizeof line, file)) {
        typeof(devices[0]) d = {0};
        Process p = {0};
        if (sscanf(line, "device %d %95s %llu %llu %d %d %d %d %d %95[^\n]", &d.parent, d.uuid, &d.total, &d.used,
                   &d.busy, &d.major, &d.mig, &d.gpu_instance, &d.compute_instance, d.name) == 10)
            devices[count++] = d;
        else if (sscanf(line, "process %d %u %llu", &target, &p.pid, &p.used) == 3)
            devices[target].process[devices[target].processes++] = p;
        else if (sscanf(line, "fail %79s %d %d", name, &target, &code) == 3) {
            if ((!strcmp(name, "*") || !strcmp(name, call)) && (target < 0 || target == device)) result = code;
        } else
            sscanf(line, "driver %79s", driver);
    }
    fclose(file);
    if (result == -2) raise(SIGSEGV);
    while (result == -1) pause();
    return result;
}

#define ENTER(call, device) do { int code = enter(call, device); if (code) return code; } while (0)
#define NUMBER ((int)(intptr_t)handle - 1)
#define D devices[NUMBER]

static int child(int parent, unsigned place, void **handle) {
    for (int i = 0; i < count; i++)
        if (devices[i].parent == parent && place-- == 0) return *handle = (void *)(intptr_t)(i + 1), OK;
    return parent < 0 ? INVALID : NOT_FOUND;
}

int nvmlInitWithFlags(unsigned flags) { return enter("init", -1); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "Some other error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { ENTER("driver", -1); snprintf(out, size, "%s", driver); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **out) { ENTER("handle", index); return child(-1, index, out); }
int nvmlDeviceGetUUID(void *handle, char *out, unsigned size) { ENTER("uuid", NUMBER); snprintf(out, size, "%s", D.uuid); return OK; }
int nvmlDeviceGetName(void *handle, char *out, unsigned size) { ENTER("name", NUMBER); snprintf(out, size, "%s", D.name); return OK; }
int nvmlDeviceGetMinorNumber(void *handle, unsigned *out) { ENTER("minor", NUMBER); *out = NUMBER; return D.parent < 0 ? OK : INVALID; }
int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *out) { ENTER("slots", NUMBER); *out = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned index, void **out) { ENTER("slice", NUMBER); return child(NUMBER, index, out); }
int nvmlDeviceGetGpuInstanceId(void *handle, unsigned *out) { ENTER("instance", NUMBER); *out = D.gpu_instance; return OK; }
int nvmlDeviceGetComputeInstanceId(void *handle, unsigned *out) { ENTER("instance", NUMBER); *out = D.compute_instance; return OK; }

int nvmlDeviceGetCount_v2(unsigned *out) {
    ENTER("count", -1);
    *out = 0;
    for (int i = 0; i < count; i++) *out += devices[i].parent < 0;
    return OK;
}

int nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor) {
    ENTER("capability", NUMBER);
    *major = D.major, *minor = 0;
    return D.parent < 0 ? OK : INVALID;
}

int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
    ENTER("mig", NUMBER);
    *current = *pending = D.mig;
    return D.major >= 8 ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo(void *handle, Memory *out) {
    ENTER("memory", NUMBER);
    *out = (Memory){D.total, D.total - D.used - RESERVED, D.used + RESERVED};
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(void *handle, MemoryV2 *out) {
    ENTER("memory_v2", NUMBER);
    *out = (MemoryV2){out->version, D.total, RESERVED, D.total - D.used - RESERVED, D.used};
    return OK;
}

int nvmlDeviceGetUtilizationRates(void *handle, unsigned out[2]) {
    ENTER("utilization", NUMBER);
    out[0] = out[1] = D.busy;
    return D.mig || D.parent >= 0 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *size, Process *out) {
    ENTER("processes", NUMBER);
    unsigned room = *size;
    *size = D.processes;
    if (room < *size) return TOO_SMALL;
    if (*size) memcpy(out, D.process, *size * sizeof(Process));
    return OK;
}

/* The two calls of libcuda.so.1 that the self-test makes. The same file is installed under that name. */
int cuInit(unsigned flags) { return enter("cuInit", -1); }

int cuDeviceGetCount(int *out) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) return nvmlDeviceGetCount_v2((unsigned *)out);
    for (*out = *visible != 0; *visible; visible++) *out += *visible == ',';
    return OK;
}
