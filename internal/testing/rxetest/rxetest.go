// Package rxetest helps the tests that run as root inside the lab's first guest.
package rxetest

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Device is the guest's SoftRoCE device, on eth0.
const Device = "rxe0"

// Patience is how long anything that should happen may take.
const Patience = 20 * time.Second

// Addr is the address of eth0.
var Addr = netip.MustParseAddr("192.0.2.1")

// Must returns value, and panics if there is an error.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// OK ends the test if there is an error.
func OK(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Try runs a line of /bin/sh, and gives up waiting for it after Patience.
func Try(line string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	var out []byte
	done := make(chan error, 1)
	go func() { // a process that sleeps in the kernel cannot be killed
		var err error
		out, err = exec.CommandContext(ctx, "/bin/sh", "-c", line).CombinedOutput()
		done <- err
	}()
	select {
	case err := <-done:
		if err != nil {
			return "", fmt.Errorf("%s: %w: %s", line, err, out)
		}
		return string(out), nil
	case <-ctx.Done():
		return "", fmt.Errorf("%s: still running after %v", line, Patience)
	}
}

// Run is Try, and ends the test if the line fails.
func Run(t testing.TB, line string) string {
	t.Helper()
	out, err := Try(line)
	OK(t, err)
	return out
}

// Eventually calls try until it returns nil.
func Eventually(t testing.TB, try func() error) {
	t.Helper()
	for deadline := time.Now().Add(Patience); ; time.Sleep(5 * time.Millisecond) {
		if err := try(); err == nil {
			return
		} else if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}

// Readable waits for a descriptor and reports whether it became readable in time.
func Readable(fd int, within time.Duration) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(within.Milliseconds()))
		if err != unix.EINTR { //nolint:errorlint // a bare errno
			return n > 0
		}
	}
}

// NoLeaks fails the test if, once its later clean-ups have run, the kernel counts other RDMA objects
// than it does now, or the process has other descriptors. With cm set, verbs contexts and their
// descriptors are left out, since librdmacm keeps one.
func NoLeaks(t testing.TB, cm bool) {
	t.Helper()
	census := func() map[string]string {
		counts := map[string]string{}
		fields := strings.Fields(Run(t, "rdma resource show "+Device))[2:]
		for i := 0; i+1 < len(fields); i += 2 {
			counts[fields[i]] = fields[i+1]
		}
		for _, fd := range Must(os.ReadDir("/proc/self/fd")) {
			target, _ := os.Readlink("/proc/self/fd/" + fd.Name()) // the directory's own has gone
			if strings.Contains(target, "rdma_cm") || !cm && (strings.Contains(target, "infiniband") || strings.Contains(target, "timerfd")) {
				counts["fd "+fd.Name()] = target
			}
		}
		if cm {
			delete(counts, "ctx")
		}
		return counts
	}
	before := census()
	t.Cleanup(func() {
		if after := census(); !maps.Equal(before, after) {
			t.Errorf("leak: before %v, after %v", before, after)
		}
	})
}
