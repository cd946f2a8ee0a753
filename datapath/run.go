package datapath

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"ipoibd/internal/poll"
)

// After a packet a worker keeps its processor (see sleeper) for as long again as the traffic has
// lasted, within these bounds. So the host's occasional lone packets cost next to nothing.
const shortestHot, longestHot = 10 * time.Millisecond, time.Second

// spell is a stretch of traffic with no pause longer than longestHot.
type spell struct{ first, last time.Time }

func (s *spell) extend(now time.Time) {
	if now.Sub(s.last) > longestHot {
		s.first = now
	}
	s.last = now
}

func (s *spell) hotUntil() time.Time {
	return s.last.Add(min(max(s.last.Sub(s.first), shortestHot), longestHot))
}

// run gives the halves their turns until the worker is stopped.
func (t *thread) run() {
	w := t.worker
	set, err := poll.NewSet()
	if err != nil {
		w.fatal(err)
		return
	}
	defer func() { _ = set.Close() }() // nothing was written to it
	s := sleeper{set: set}

	const queue, channel, bell = 0, 1, 2
	fds := [...]unix.PollFd{
		queue:   {Events: unix.POLLIN, Revents: unix.POLLIN},
		channel: {Fd: int32(t.channel.FD()), Events: unix.POLLIN},
		bell:    {Fd: int32(t.bell.fd), Events: unix.POLLIN},
	}
	var traffic spell
	for !w.stopped.Load() {
		now, before := time.Now(), t.packets()
		busy := t.work(now, fds[queue].Revents != 0)
		if t.packets() != before {
			traffic.extend(now)
		}
		if busy = busy || now.Sub(traffic.last) < w.path.cfg.BusyPoll; !busy {
			busy = t.prepareSleep(fds[channel].Revents != 0)
			fds[channel].Revents = 0
		}
		if busy || w.stopped.Load() {
			fds[queue].Revents = unix.POLLIN
			continue
		}

		fds[queue].Fd = -1
		if t.sender != nil && !t.sender.paused() {
			fds[queue].Fd = int32(w.queue.FD())
		}
		if t.sender != nil && t.sender.timed() {
			keepTimersExact()
		}
		if err := s.sleep(fds[:], now, t.deadline(), traffic.hotUntil()); err != nil {
			w.fatal(fmt.Errorf("waiting for packets: %w", err))
		}
		if fds[bell].Revents != 0 {
			t.bell.silence()
		}
		if fds[channel].Revents&(unix.POLLERR|unix.POLLHUP) != 0 {
			w.fatal(errors.New("the completion channel was closed: the device is gone"))
		}
		if fds[queue].Fd < 0 {
			fds[queue].Revents = unix.POLLIN
		}
	}
}

// keepTimersExact gives this thread the kernel's usual timer slack. The daemon widens it,
// which would stretch a pause for the datagram queue many times over.
func keepTimersExact() {
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(50*time.Microsecond), 0, 0, 0) // at worst the pause is longer
}
