// Package hosttest gives a package's tests a network stack of their own.
package hosttest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"
)

const insideVariable = "IPOIBD_TEST_NAMESPACE"

// Main runs the tests in new network and mount namespaces with an empty /run, and returns
// their exit code. Any user but root gets a user namespace as well.
func Main(m *testing.M) int { return Isolate(m.Run) }

// Isolate is Main for any program: it starts this one again in the namespaces, to call run.
func Isolate(run func() int) int {
	if os.Getenv(insideVariable) != "" {
		if err := syscall.Mount("tmpfs", "/run", "tmpfs", 0, ""); err != nil {
			fmt.Fprintln(os.Stderr, "mount a private /run:", err)
			return 1
		}
		return run()
	}
	runtime.LockOSThread() // Pdeathsig follows the thread
	child := exec.CommandContext(context.Background(), "/proc/self/exe", os.Args[1:]...)
	child.Stdout, child.Stderr = os.Stdout, os.Stderr
	child.Env = append(os.Environ(), insideVariable+"=1", "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	child.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:   syscall.CLONE_NEWNET,
		Unshareflags: syscall.CLONE_NEWNS, // this way the runtime also makes the mounts private
		Pdeathsig:    syscall.SIGKILL,
	}
	if os.Geteuid() != 0 {
		child.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		child.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		child.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	err := child.Run()
	if err == nil {
		return 0
	}
	if !errors.As(err, new(*exec.ExitError)) {
		fmt.Fprintf(os.Stderr, "enter a network namespace: %v: run as root, or allow user namespaces\n", err)
	}
	return 1
}

// IP runs commands of ip(8), given without "ip", and returns what they print.
func IP(t testing.TB, commands ...string) string {
	t.Helper()
	// Not the test's context, which has ended when its clean-ups run.
	ip := exec.CommandContext(context.Background(), "ip", "-batch", "-")
	ip.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	out, err := ip.CombinedOutput()
	if err != nil {
		t.Fatalf("ip %q: %v: %s", commands[:min(len(commands), 8)], err, out)
	}
	return string(out)
}

// Eventually fails the test unless a condition comes true soon.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !condition(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// Descriptors counts the process's open descriptors.
func Descriptors(t testing.TB) int {
	t.Helper()
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		t.Fatal(err)
	}
	return len(entries)
}
