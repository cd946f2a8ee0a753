package datapath

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"ipoibd/internal/deadline"
	"ipoibd/internal/packet"
	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/wire"
)

// A turn reads at most this much, so that receiving gets its share and what was read is sent.
const readBatchPackets, readBatchBytes = 256, 256 << 10

// sender is the half of a worker that reads from the host. It owns the outbound connections and
// the lanes to them. A packet goes through its pieces from left to right:
//
//	router → splitter, if it needs cutting or a checksum → transmitter or datagramSender
//
// Sends complete in a queue of their own, so that a lone packet's acknowledgement need not wake
// the worker. See half for what it shares with the receiver.
type sender struct {
	half
	router      router
	splitter    splitter
	icmp        icmpSource
	transmitter transmitter
	datagrams   datagramSender
}

func (s *sender) init(w *Worker) {
	h := &s.half
	h.init(w, outbound, w.path.plan.OutboundLimit)
	s.transmitter.init(h)
	s.datagrams = datagramSender{half: h, ud: w.path.datagrams}
	s.icmp = newICMPSource(h)
	s.splitter = newSplitter(h, &s.transmitter, &s.datagrams, &s.icmp)
	s.router = newRouter(h, &s.transmitter, &s.splitter, &s.icmp)
	h.reaper.release = func(c *Conn, _ stats.Reap) { s.transmitter.release(c) }
}

func (s *sender) open(channel hca.Channel) (err error) {
	s.completions.cq, err = s.path.cfg.Device.CreateCQ(s.path.plan.SendSlots+cqSlack, channel)
	return err
}

// start lets packets leave by c, first those that waited for it.
func (s *sender) start(c *Conn, terms wire.Terms) {
	s.adopt(c, terms)
	s.router.connected(c)
}

// turn handles one batch of acknowledgements and one of packets, and reports whether more wait.
func (s *sender) turn(now time.Time, queueReadable bool) (more bool) {
	if !s.beginTurn(now) {
		return false
	}
	uncollected := s.transmitter.collect() == pollBatch
	unread := queueReadable && s.readQueue()
	s.datagrams.flush()
	s.transmitter.flush(!uncollected)
	s.reaper.expire()
	return uncollected || unread
}

// readQueue forwards a batch of packets from the host, and reports whether more may wait.
func (s *sender) readQueue() (more bool) {
	for packets, bytes := 0, 0; packets < readBatchPackets && bytes < readBatchBytes; packets++ {
		if s.datagrams.backlogged() {
			return false
		}
		buf := s.transmitter.pool.landing.buf
		n, err := s.queue.Read(buf[recordAt:])
		if err != nil {
			if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
				s.worker.fatal(fmt.Errorf("reading from the interface: %w", err))
			}
			return false
		}
		s.packets++
		bytes += n
		if n < packet.OffloadLen {
			s.dropTx(stats.DropMalformed)
			continue
		}
		s.router.forward(packet.ParseOffload(buf[recordAt:]), buf[packetAt:recordAt+n])
	}
	return true
}

// prepareSleep asks to be woken by an acknowledgement if anything waits for one, and reports
// whether one slipped in before.
func (s *sender) prepareSleep() (busy bool) {
	return !s.completions.armed && s.transmitter.waiting() && s.completions.arm() && s.transmitter.collect() > 0
}

// paused reports whether the TUN queue is left unread for now.
func (s *sender) paused() bool { return !s.datagrams.pausedSince.IsZero() }

func (s *sender) deadline() (next time.Time) {
	switch {
	case s.paused():
		next = s.now.Add(datagramRetryPeriod)
	case len(s.transmitter.busy) > 0:
		next = s.now.Add(sendCheckPeriod)
	}
	return deadline.Earliest(next, s.reaper.deadline())
}

// abandon counts the packets that will now never leave.
func (s *sender) abandon() {
	s.mailbox.obey()
	s.stats.TxDrops[stats.DropShutdown].Add(uint64(s.router.lot.packets + s.transmitter.heldPackets()))
}
