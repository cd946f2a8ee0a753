package datapath

import (
	"errors"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// hotSleep is how long a worker sleeps without telling the Go scheduler. Handing its
// processor back and taking it again costs more than a packet does, so it is done only when
// the traffic has paused. The runtime can still interrupt such a sleep with a signal.
const hotSleep = 20 * time.Millisecond

// run gives the worker its turns until it is stopped.
func (w *Worker) run() {
	const queue, channel, bell = 0, 1, 2
	fds := [...]unix.PollFd{
		queue:   {Events: unix.POLLIN, Revents: unix.POLLIN},
		channel: {Fd: int32(w.channel.FD()), Events: unix.POLLIN},
		bell:    {Fd: int32(w.mailbox.bell), Events: unix.POLLIN},
	}
	var spinUntil time.Time
	for woken := true; !w.stopped; {
		now, before := time.Now(), w.progress
		busy := w.work(now, fds[queue].Revents != 0)
		if w.progress != before {
			spinUntil = now.Add(w.path.cfg.BusyPoll)
		}
		if busy || now.Before(spinUntil) {
			fds[queue].Revents = unix.POLLIN
			continue
		}
		busy = w.prepareSleep(fds[channel].Revents != 0)
		fds[channel].Revents = 0
		if busy || w.stopped {
			fds[queue].Revents = unix.POLLIN
			continue
		}

		fds[queue].Fd = int32(w.queue.FD())
		if !w.pausedSince.IsZero() {
			fds[queue].Fd = -1
		}
		var err error
		if woken, err = sleep(fds[:], now, w.Deadline(), woken); err != nil {
			w.fatal(fmt.Errorf("waiting for packets: %w", err))
		}
		if fds[bell].Revents != 0 {
			w.mailbox.silence()
		}
		if fds[channel].Revents&(unix.POLLERR|unix.POLLHUP) != 0 {
			w.fatal(errors.New("the completion channel was closed: the device is gone"))
		}
		if fds[queue].Fd < 0 {
			fds[queue].Revents = unix.POLLIN
		}
	}
}

// sleep waits for one of fds or for the deadline, and reports whether it was the former.
func sleep(fds []unix.PollFd, now, deadline time.Time, hot bool) (woken bool, err error) {
	limit := time.Hour
	if hot {
		limit = hotSleep
	}
	if !deadline.IsZero() {
		limit = min(limit, max(deadline.Sub(now), 0))
	}
	timeout := unix.NsecToTimespec(int64(limit))
	var n int
	if hot {
		r, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&fds[0])), uintptr(len(fds)),
			uintptr(unsafe.Pointer(&timeout)), 0, 0, 0)
		if n = int(r); errno != 0 {
			err = errno
		}
	} else {
		n, err = unix.Ppoll(fds, &timeout, nil)
	}
	if errors.Is(err, unix.EINTR) {
		return false, nil
	}
	return n > 0, err
}
