package daemon

import (
	"math"
	"os"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const maxDefaultWorkers = 8

// reserveWorkers returns the number of workers. Each can keep a processor of the runtime
// to itself, so two more are provided for the control goroutine and everything else.
func reserveWorkers(configured int) int {
	workers := configured
	if workers == 0 {
		// GOMAXPROCS starts out within the control group's CPU limit.
		workers = min(runtime.NumCPU(), runtime.GOMAXPROCS(0), maxDefaultWorkers)
	}
	runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), workers+2))
	return workers
}

// lockLimit raises the limit on locked memory as far as we may, and returns it in bytes,
// or zero if there is none.
func lockLimit() int {
	var limit unix.Rlimit
	if mayLockAnything() || unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return 0
	}
	if limit.Cur < limit.Max && unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit.Max, Max: limit.Max}) == nil {
		limit.Cur = limit.Max
	}
	if limit.Cur >= math.MaxInt {
		return 0
	}
	return max(int(limit.Cur), 1)
}

// mayLockAnything looks for CAP_IPC_LOCK, which counts only in the first user namespace.
func mayLockAnything() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	if err != nil || sets[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	users, err := os.ReadFile("/proc/self/uid_map") // absent from a kernel without user namespaces
	return err != nil || slices.Equal(strings.Fields(string(users)), []string{"0", "0", "4294967295"})
}
