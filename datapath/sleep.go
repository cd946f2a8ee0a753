package datapath

import (
	"errors"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"ipoibd/internal/deadline"
	"ipoibd/internal/poll"
)

// sleeper waits for descriptors in one of two ways.
//
// While traffic flows it calls ppoll without telling the Go scheduler, since handing the
// processor back and taking it again costs more than a packet does. The runtime can still
// interrupt that with a signal. When traffic has paused it parks in the runtime's poller, so
// that the whole process sleeps. An ordinary blocking call would be worse than both: the
// runtime's monitor thread polls every 20 µs for a while after each.
type sleeper struct {
	set     *poll.Set // holds the descriptors only while parked, or every packet would wake the poller
	watched []int
}

// sleep waits until one of fds is ready or until wake, which may be zero, and fills in Revents.
// Before hotUntil it keeps the processor.
func (s *sleeper) sleep(fds []unix.PollFd, now, wake, hotUntil time.Time) error {
	if now.Before(hotUntil) {
		goyield()
		return ppoll(fds, now, deadline.Earliest(wake, hotUntil))
	}
	if err := s.park(fds, wake); err != nil {
		return err
	}
	return ppoll(fds, now, now) // the set does not say which are ready
}

// goyield starts a new time slice on the same thread. Otherwise the runtime takes a sleeping worker
// for one that has run too long: a signal wakes it, and another thread is woken to take it over.
// Gosched would wake that thread too. The runtime promises to keep the name (go.dev/issue/67401).
//
//go:linkname goyield runtime.goyield
func goyield()

func (s *sleeper) park(fds []unix.PollFd, wake time.Time) error {
	s.watched = s.watched[:0]
	for _, fd := range fds {
		if fd.Fd >= 0 {
			s.watched = append(s.watched, int(fd.Fd))
		}
	}
	if err := s.set.Add(s.watched...); err != nil {
		return err
	}
	return errors.Join(s.set.Wait(wake), s.set.Remove(s.watched...))
}

func ppoll(fds []unix.PollFd, now, until time.Time) error {
	for ; ; now = time.Now() {
		timeout := unix.NsecToTimespec(int64(max(until.Sub(now), 0)))
		_, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&fds[0])), uintptr(len(fds)),
			uintptr(unsafe.Pointer(&timeout)), 0, 0, 0)
		if errno == 0 {
			return nil
		}
		if errno != unix.EINTR {
			return errno
		}
	}
}
