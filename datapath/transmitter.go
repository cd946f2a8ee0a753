package datapath

import (
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"ipoibd/internal/packet"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/wire"
	"ipoibd/verbs"
)

// maxBatchedPacket is the largest packet that is worth copying to share a message.
const maxBatchedPacket = 32 << 10

// sendCheckPeriod is how often acknowledgements are collected when nothing waits for them.
const sendCheckPeriod = 50 * time.Millisecond

// transmitter packs packets into messages, posts those to outbound connections, and takes their
// slots back as they are acknowledged.
type transmitter struct {
	*half
	pool             sendPool
	busy             []*Conn // with messages queued
	chain            [sendDepth]verbs.Send
	strayCompletions bool         // a destroyed queue pair may have left some
	inUse            atomic.Int32 // slots, for Path.Usage
}

func (x *transmitter) init(h *half) {
	x.half = h
	x.pool.init(h.path.arena, h.path.plan.firstSendSlot(h.worker.number), h.path.plan.SendSlots)
}

// sendQueue is an outbound connection's messages, oldest first. Those before unposted are
// the adapter's.
type sendQueue struct {
	head, unposted, tail *message
	queued, posted       int
	inlineBytes          int
	isBusy               bool      // in transmitter.busy
	lastProgress         time.Time // when the queue was last empty or acknowledged
}

// admit reports whether c may take another slot. A quarter of the pool is kept for connections
// that hold none, and of the rest one holds at most twice what is free. So a healthy peer finds
// room beside many stuck ones, and nobody waits for a peer.
func (x *transmitter) admit(c *Conn) bool {
	free, reserve := len(x.pool.free), len(x.pool.messages)/4
	if c.queued < 2*(free-reserve) || c.queued == 0 && free > 0 {
		return true
	}
	x.dropTx(stats.DropQueueFull)
	return false
}

// queuePacket adds an IP packet to c's queue. One that lies in the landing slot and starts a
// message stays where it is; any other is copied.
func (x *transmitter) queuePacket(c *Conn, offload packet.Offload, bytes []byte) bool {
	extended := c.terms.Features.Has(wire.FeatureOffload | wire.FeatureBatch)
	m := c.tail
	shares := m != nil && m.open && len(bytes) <= maxBatchedPacket
	if shares && offload.Partial() && m.coalesce(offload, bytes) {
		x.count(stats.EventCoalesced)
		return true
	}
	if shares && m.end+recordOverhead+len(bytes) <= maxMessage {
		copy(m.buf[m.end+recordOverhead:], bytes)
	} else {
		if !x.admit(c) {
			return false
		}
		m = x.pool.take()
		if &bytes[0] == &x.pool.landing.buf[packetAt] {
			m, x.pool.landing = x.pool.landing, m
		} else {
			copy(m.buf[packetAt:], bytes)
		}
		if extended {
			m.start, m.end, m.open = 0, wire.HeaderLen, c.terms.Features.Has(wire.FeatureBatch)
			wire.PutExtensionHeader(m.buf, wire.KindRecords)
		} else {
			m.start, m.end = packetAt-wire.HeaderLen, packetAt
			wire.PutHeader(m.buf[m.start:], etherTypeOf(bytes))
		}
		x.enqueue(c, m)
	}
	if extended {
		m.lastRecord = m.end
		m.describeLast(offload, len(bytes))
		m.end += recordOverhead
	}
	m.end += len(bytes)
	m.packets++
	m.bytes += len(bytes)
	return true
}

// sendFrame sends a frame of the daemon's own, which only another ipoibd understands.
func (x *transmitter) sendFrame(c *Conn, frame []byte) {
	switch {
	case !c.terms.Features.Has(wire.FeatureProbe):
		x.dropTx(stats.DropUnknownType)
	case len(frame) > wire.HeaderLen+c.terms.MTU:
		x.dropTx(stats.DropTooBig)
	case x.admit(c):
		c.used.Add(1)
		x.queueFrame(c, frame)
	}
}

func (x *transmitter) probe(c *Conn) {
	// With messages in flight, their fate tells as much.
	if c.phase == running && c.queued == 0 && len(x.pool.free) > 0 {
		var frame [wire.HeaderLen]byte
		wire.PutExtensionHeader(frame[:], wire.KindProbe)
		x.queueFrame(c, frame[:])
		x.stats.Count(stats.EventProbeSent)
	}
}

func (x *transmitter) queueFrame(c *Conn, frame []byte) {
	m := x.pool.take()
	m.start, m.end = 0, copy(m.buf, frame)
	x.enqueue(c, m)
}

func (x *transmitter) enqueue(c *Conn, m *message) {
	if c.tail == nil {
		c.head, c.lastProgress = m, x.now
	} else {
		c.tail.next = m
	}
	if c.unposted == nil {
		c.unposted = m
	}
	c.tail = m
	c.queued++
	if !c.isBusy {
		c.isBusy = true
		x.busy = append(x.busy, c)
	}
}

// dequeue frees c's oldest message, and returns how many packets it held.
func (x *transmitter) dequeue(c *Conn) (packets int) {
	m := c.head
	if m == c.unposted {
		c.unposted = m.next
	} else {
		c.posted--
	}
	if c.head = m.next; c.head == nil {
		c.tail = nil
	}
	c.queued--
	packets = m.packets
	m.next, m.packets, m.bytes, m.open = nil, 0, 0, false
	x.pool.free = append(x.pool.free, m)
	return packets
}

// flush posts what this turn has queued, one chain for each connection. Silence counts as a
// stall only once every acknowledgement has been collected: the pause may have been our own.
func (x *transmitter) flush(allAcknowledged bool) {
	if len(x.busy) == 0 {
		return
	}
	stallTimeout := x.path.cfg.StallTimeout
	x.busy = slices.DeleteFunc(x.busy, func(c *Conn) bool {
		switch {
		case c.phase > quiescing:
		case c.queued == 0 && c.phase == quiescing:
			x.halt(c, Quiet, nil)
		case allAcknowledged && c.posted > 0 && stallTimeout > 0 && x.now.Sub(c.lastProgress) >= stallTimeout:
			x.halt(c, Stalled, fmt.Errorf("the peer took nothing for %v: it is frozen, overloaded or cut off", stallTimeout))
		case c.unposted != nil:
			x.post(c)
		}
		c.isBusy = c.queued > 0
		return !c.isBusy
	})
	x.inUse.Store(int32(len(x.pool.messages) - 1 - len(x.pool.free)))
}

func (x *transmitter) post(c *Conn) {
	chain := x.chain[:0]
	for m := c.unposted; m != nil && c.posted+len(chain) < sendDepth; m = m.next {
		chain = append(chain, verbs.Send{
			ID:  tag{request: requestSend, generation: c.generation, conn: c.index, slot: m.slot}.id(),
			Buf: m.buf[m.start:m.end], LKey: x.path.arena.lkey, Inline: m.end-m.start <= c.inlineBytes,
		})
	}
	if len(chain) == 0 {
		return
	}
	// The last completion speaks for those before it.
	chain[len(chain)-1].Signaled = true
	if c.posted == 0 {
		c.lastProgress = x.now
	}
	n, err := c.qp.PostSend(chain)

	var packets, bytes int
	for range n {
		m := c.unposted
		packets, bytes = packets+m.packets, bytes+m.bytes
		m.open, c.unposted = false, m.next
	}
	c.posted += n
	if packets > 0 {
		c.used.Add(1)
		x.tally.carried(byConnection, c.peer, packets, bytes, n)
	}
	if err != nil {
		x.halt(c, Broken, err)
	}
}

// waiting reports whether anything waits for an acknowledgement.
func (x *transmitter) waiting() bool {
	return slices.ContainsFunc(x.busy, func(c *Conn) bool { return c.unposted != nil || c.phase != running })
}

// collect handles one batch of acknowledgements, and returns its size.
func (x *transmitter) collect() int {
	if len(x.busy) == 0 && !x.strayCompletions {
		return 0
	}
	batch := x.completions.poll()
	x.strayCompletions = x.strayCompletions && len(batch) == pollBatch
	for i := range batch {
		x.completed(&batch[i])
	}
	return len(batch)
}

func (x *transmitter) completed(done *verbs.Completion) {
	t := tagOf(done.ID)
	c := x.conns.of(t)
	if c == nil {
		x.stats.Count(stats.EventStaleCompletion)
		return
	}
	// A request that fails always completes, so the unsignalled ones before it succeeded.
	m := &x.pool.messages[t.slot-x.pool.first]
	for c.head != m {
		x.dequeue(c)
	}
	packets := x.dequeue(c)
	c.lastProgress = x.now
	if done.Status == verbs.StatusSuccess {
		c.heard.Add(1)
	} else {
		x.stats.TxDrops[stats.DropConnectionLost].Add(uint64(packets))
		x.failed(c, done.Status)
	}
	if c.phase == awaitingFlush && c.posted == 0 {
		x.reaper.destroy(c, stats.ReapFlushed)
	}
}

// release takes back the slots of a destroyed queue pair.
func (x *transmitter) release(c *Conn) {
	x.strayCompletions = x.strayCompletions || c.posted > 0
	for c.head != nil {
		x.stats.TxDrops[stats.DropConnectionLost].Add(uint64(x.dequeue(c)))
	}
}

// heldPackets returns how many packets are not known to have arrived.
func (x *transmitter) heldPackets() (n int) {
	for _, c := range x.busy {
		for m := c.head; m != nil; m = m.next {
			n += m.packets
		}
	}
	return n
}
