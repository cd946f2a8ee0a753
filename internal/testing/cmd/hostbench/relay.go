package main

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"ipoibd/tun"
)

// startRelay is the baseline: for each direction a loop that reads a packet and writes it.
func startRelay(l *link) (stop func() error, err error) { return startRelays(l, false), nil }

// startCopyingRelay makes the same copies as the workers: one on the way, as their adapter does.
func startCopyingRelay(l *link) (stop func() error, err error) { return startRelays(l, true), nil }

func startRelays(l *link, copies bool) (stop func() error) {
	var stopped atomic.Bool
	ended := make(chan error)
	for end := range 2 {
		go func() { ended <- relay(l.queue(end), l.queue(1-end), copies, &stopped) }()
	}
	return func() error {
		stopped.Store(true)
		return errors.Join(<-ended, <-ended)
	}
}

func relay(from, to *tun.Queue, copies bool, stopped *atomic.Bool) error {
	frame, second := make([]byte, tun.HeaderSize+1<<16), make([]byte, tun.HeaderSize+1<<16)
	for !stopped.Load() {
		n, err := from.Read(frame)
		if errors.Is(err, unix.EAGAIN) {
			await(from)
			continue
		}
		if err == nil {
			out := frame[:n]
			if copies {
				out = second[:copy(second, out)]
			}
			_, err = to.Write(out)
		}
		if err != nil {
			return fmt.Errorf("relaying: %w", err)
		}
	}
	return nil
}

// await sleeps as a busy worker does, without telling the Go scheduler, so that the baseline
// pays nothing that the workers do not. However it ends, the next read tells.
func await(q *tun.Queue) {
	fd := unix.PollFd{Fd: int32(q.FD()), Events: unix.POLLIN}
	timeout := unix.NsecToTimespec(int64(20 * time.Millisecond))
	_, _, _ = unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&fd)), 1, uintptr(unsafe.Pointer(&timeout)), 0, 0, 0)
}
