package datapath

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"ipoibd/internal/deadline"
)

// sleeper waits for descriptors in one of two ways.
//
// While traffic flows it calls ppoll without telling the Go scheduler, since handing the
// processor back and taking it again costs more than a packet does. The runtime can still
// interrupt that with a signal. When traffic has paused it parks in the runtime's poller, so
// that the whole process sleeps. An ordinary blocking call would be worse than both: the
// runtime's monitor thread polls every 20 µs for a while after each.
type sleeper struct {
	epoll *os.File // holds the descriptors only while parked, or every packet would wake the poller
	raw   syscall.RawConn
}

func newSleeper() (*sleeper, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("creating a worker's epoll instance: %w", err)
	}
	err = unix.SetNonblock(fd, true) // so that the runtime's poller takes it
	s := &sleeper{epoll: os.NewFile(uintptr(fd), "epoll")}
	if err == nil {
		s.raw, err = s.epoll.SyscallConn()
	}
	if err != nil {
		s.close()
		return nil, fmt.Errorf("preparing a worker's epoll instance: %w", err)
	}
	return s, nil
}

func (s *sleeper) close() { _ = s.epoll.Close() } // nothing was written to it

// sleep waits until one of fds is ready or until wake, which may be zero, and fills in Revents.
// Before hotUntil it keeps the processor.
func (s *sleeper) sleep(fds []unix.PollFd, now, wake, hotUntil time.Time) error {
	if !now.Before(hotUntil) {
		return s.park(fds, wake)
	}
	wake = deadline.Earliest(wake, hotUntil)
	for {
		if _, err := ppoll(fds, wake.Sub(now)); !errors.Is(err, unix.EINTR) {
			return err
		}
		now = time.Now()
	}
}

func (s *sleeper) park(fds []unix.PollFd, wake time.Time) (err error) {
	watch := func(epoll uintptr, op int) {
		for _, fd := range fds {
			if fd.Fd >= 0 && err == nil {
				err = unix.EpollCtl(int(epoll), op, int(fd.Fd), &unix.EpollEvent{Events: unix.EPOLLIN})
			}
		}
	}
	if err := s.epoll.SetReadDeadline(wake); err != nil {
		return err
	}
	for i := range fds {
		fds[i].Revents = 0
	}
	watching := false
	waitErr := s.raw.Read(func(epoll uintptr) bool {
		if !watching {
			watching = true
			watch(epoll, unix.EPOLL_CTL_ADD) // one that is ready already wakes the poller at once
			return err != nil
		}
		n, pollErr := ppoll(fds, 0)
		return n > 0 || pollErr != nil
	})
	if errors.Is(waitErr, os.ErrDeadlineExceeded) {
		waitErr = nil
	}
	if watching {
		waitErr = errors.Join(waitErr, s.raw.Control(func(epoll uintptr) { watch(epoll, unix.EPOLL_CTL_DEL) }))
	}
	return errors.Join(err, waitErr)
}

func ppoll(fds []unix.PollFd, limit time.Duration) (int, error) {
	timeout := unix.NsecToTimespec(int64(max(limit, 0)))
	n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&fds[0])), uintptr(len(fds)),
		uintptr(unsafe.Pointer(&timeout)), 0, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
