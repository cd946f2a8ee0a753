//go:build guest

package uring

import (
	"bytes"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"ipoibd/internal/testing/hosttest"
	"ipoibd/internal/testing/rxetest"
)

const half = 32 << 10

func newMemory(t *testing.T) []byte {
	memory := rxetest.Must(unix.Mmap(-1, 0, 2*half, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	t.Cleanup(func() { rxetest.OK(t, unix.Munmap(memory)) })
	return memory
}

func pinnedKiB() string {
	_, rest, _ := strings.Cut(string(rxetest.Must(os.ReadFile("/proc/self/status"))), "VmPin:")
	return strings.Fields(rest)[0]
}

func TestTransfers(t *testing.T) {
	memory := newMemory(t)
	ring := rxetest.Must(New(memory))
	defer ring.Close()
	var pipe [2]int
	rxetest.OK(t, unix.Pipe2(pipe[:], unix.O_CLOEXEC))
	defer unix.Close(pipe[0])
	defer unix.Close(pipe[1])

	out, in := memory[:half], memory[half:]
	want := unix.EAGAIN
	if strings.HasPrefix(rxetest.Run(t, "uname -r"), "6.1.") {
		want = unix.EOPNOTSUPP // its pipes cannot promise not to wait
	}
	if _, errno := ring.Read(pipe[0], in); errno != want {
		t.Fatalf("an empty pipe gave %v, want %v", errno, want)
	}
	if want == unix.EOPNOTSUPP {
		if CopiesFaster() {
			t.Error("calls that fail count as faster")
		}
		return
	}
	if _, errno := ring.Write(pipe[1], []byte("from outside")); errno != unix.EFAULT {
		t.Errorf("memory that is not registered gave %v", errno)
	}
	random := rand.NewChaCha8([32]byte{})
	allocations := testing.AllocsPerRun(50, func() {
		size := 1 + int(random.Uint64()%half)
		_, _ = random.Read(out[:size])
		written, writeErr := ring.Write(pipe[1], out[:size])
		read, readErr := ring.Read(pipe[0], in)
		if written != size || writeErr != 0 || readErr != 0 || !bytes.Equal(in[:read], out[:size]) {
			t.Fatalf("of %d bytes, wrote %d (%v) and read %d (%v)", size, written, writeErr, read, readErr)
		}
	})
	if allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func TestNothingStaysPinnedOrOpen(t *testing.T) {
	descriptors := hosttest.Descriptors(t)
	ring := rxetest.Must(New(newMemory(t)))
	if pinned := pinnedKiB(); pinned == "0" {
		t.Error("nothing was pinned")
	}
	rxetest.OK(t, ring.Close())
	rxetest.OK(t, ring.Close())
	CopiesFaster()
	readOnly := newMemory(t)
	rxetest.OK(t, unix.Mprotect(readOnly, unix.PROT_READ))
	if _, err := New(readOnly); err == nil {
		t.Error("memory that cannot be written was registered")
	}
	if pinned, now := pinnedKiB(), hosttest.Descriptors(t); pinned != "0" || now != descriptors {
		t.Errorf("%s KiB are pinned, and %d descriptors became %d", pinned, descriptors, now)
	}
}
