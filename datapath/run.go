package datapath

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// hotPeriod is how long after its last packet a worker keeps its processor: see sleeper.
const hotPeriod = time.Second

// run gives the worker its turns until it is stopped.
func (w *Worker) run() {
	s, err := newSleeper()
	if err != nil {
		w.fatal(err)
		return
	}
	defer s.close()

	const queue, channel, bell = 0, 1, 2
	fds := [...]unix.PollFd{
		queue:   {Events: unix.POLLIN, Revents: unix.POLLIN},
		channel: {Fd: int32(w.channel.FD()), Events: unix.POLLIN},
		bell:    {Fd: int32(w.mailbox.bell), Events: unix.POLLIN},
	}
	var lastPacket time.Time
	for !w.stopped {
		now, before := time.Now(), w.packets
		busy := w.work(now, fds[queue].Revents != 0)
		if w.packets != before {
			lastPacket = now
		}
		if busy = busy || now.Sub(lastPacket) < w.path.cfg.BusyPoll; !busy {
			busy = w.prepareSleep(fds[channel].Revents != 0)
			fds[channel].Revents = 0
		}
		if busy || w.stopped {
			fds[queue].Revents = unix.POLLIN
			continue
		}

		fds[queue].Fd = int32(w.queue.FD())
		if !w.pausedSince.IsZero() {
			fds[queue].Fd = -1
			keepTimersExact()
		}
		if err := s.sleep(fds[:], now, w.Deadline(), lastPacket.Add(hotPeriod)); err != nil {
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

// keepTimersExact gives this thread the kernel's usual timer slack. The daemon widens it,
// which would stretch a pause for the datagram queue many times over.
func keepTimersExact() {
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(50*time.Microsecond), 0, 0, 0) // at worst the pause is longer
}
