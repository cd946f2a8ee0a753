package datapath

import (
	"fmt"
	"slices"
	"time"

	"ipoibd/internal/packet"
	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/wire"
	"ipoibd/verbs"
)

// maxBatchedPacket is the largest packet that is worth copying to share a message.
const maxBatchedPacket = 32 << 10

const recordOverhead = wire.RecordHeaderLen + packet.OffloadLen

// message is a send slot, and the frame in it.
type message struct {
	slot       slot
	buf        []byte
	start, end int
	lastRecord int  // where the last record starts, in an extension frame
	packets    int  // IP packets in the frame
	bytes      int  // their size
	open       bool // more records may be added, until it is posted
	next       *message
}

func (m *message) describeLast(offload packet.Offload, packetLen int) {
	wire.PutRecordHeader(m.buf[m.lastRecord:], packet.OffloadLen+packetLen)
	offload.Put(m.buf[m.lastRecord+wire.RecordHeaderLen:])
}

// coalesce makes a TCP packet part of the last one, if it continues that. A slow stream at a small
// MTU comes in short trains of segments, and each would cost the receiver a write.
func (m *message) coalesce(offload packet.Offload, bytes []byte) bool {
	start := m.lastRecord + recordOverhead
	offload, whole, ok := packet.Coalesce(packet.ParseOffload(m.buf[start-packet.OffloadLen:]), m.buf[start:m.end:maxMessage], offload, bytes)
	if ok {
		m.describeLast(offload, len(whole))
		m.end = start + len(whole)
		m.packets++
		m.bytes += len(bytes)
	}
	return ok
}

// sendPool is a worker's send slots. One, the landing, is always kept to read into.
type sendPool struct {
	first    slot
	messages []message
	free     []*message // a stack, so that the slots in use stay in cache
	landing  *message
}

func (p *sendPool) init(a arena, first slot, n int) {
	p.first, p.messages = first, make([]message, n)
	for i := range p.messages {
		m := &p.messages[i]
		m.slot = first + slot(i)
		m.buf = a.slot(m.slot)
		p.free = append(p.free, m)
	}
	p.landing = p.take()
}

func (p *sendPool) take() *message {
	m := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	return m
}

// sendQueue is an outbound connection's messages, oldest first. Those before unposted are
// the adapter's.
type sendQueue struct {
	head, unposted, tail *message
	queued, posted       int
	inlineBytes          int
	isBusy               bool      // in Worker.busy
	lastProgress         time.Time // when the queue was last empty or acknowledged
}

// admit reports whether c may take another slot. A quarter of the pool is kept for connections
// that hold none, and of the rest one holds at most twice what is free. So a healthy peer finds
// room beside many stuck ones, and nobody waits for a peer.
func (w *Worker) admit(c *Conn) bool {
	free, reserve := len(w.pool.free), len(w.pool.messages)/4
	if c.queued < 2*(free-reserve) || c.queued == 0 && free > 0 {
		return true
	}
	w.dropTx(stats.DropQueueFull)
	return false
}

// queuePacket adds an IP packet to c's queue. One that lies in the landing slot and starts a
// message stays where it is; any other is copied.
func (w *Worker) queuePacket(c *Conn, offload packet.Offload, bytes []byte) bool {
	extended := c.terms.Features.Has(wire.FeatureOffload | wire.FeatureBatch)
	m := c.tail
	shares := m != nil && m.open && len(bytes) <= maxBatchedPacket
	if shares && offload.Partial() && m.coalesce(offload, bytes) {
		w.stats.Count(stats.EventCoalesced)
		return true
	}
	if shares && m.end+recordOverhead+len(bytes) <= maxMessage {
		copy(m.buf[m.end+recordOverhead:], bytes)
	} else {
		if !w.admit(c) {
			return false
		}
		m = w.pool.take()
		if &bytes[0] == &w.pool.landing.buf[packetAt] {
			m, w.pool.landing = w.pool.landing, m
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
		w.enqueue(c, m)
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
func (w *Worker) sendFrame(l *lane, frame []byte) {
	switch c := l.conn; {
	case c == nil:
		w.awaitConnection(l, parkedPacket{bytes: frame, isFrame: true})
	case !c.terms.Features.Has(wire.FeatureProbe):
		w.dropTx(stats.DropUnknownType)
	case len(frame) > wire.HeaderLen+c.terms.MTU:
		w.dropTx(stats.DropTooBig)
	case w.admit(c):
		c.used.Add(1)
		w.queueFrame(c, frame)
	}
}

func (w *Worker) probe(c *Conn) {
	// With messages in flight, their fate tells as much.
	if c.phase == running && c.queued == 0 && len(w.pool.free) > 0 {
		var frame [wire.HeaderLen]byte
		wire.PutExtensionHeader(frame[:], wire.KindProbe)
		w.queueFrame(c, frame[:])
		w.stats.Count(stats.EventProbeSent)
	}
}

func (w *Worker) queueFrame(c *Conn, frame []byte) {
	m := w.pool.take()
	m.start, m.end = 0, copy(m.buf, frame)
	w.enqueue(c, m)
}

func (w *Worker) enqueue(c *Conn, m *message) {
	if c.tail == nil {
		c.head, c.lastProgress = m, w.now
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
		w.busy = append(w.busy, c)
	}
}

// dequeue frees c's oldest message, and returns how many packets it held.
func (w *Worker) dequeue(c *Conn) (packets int) {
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
	w.pool.free = append(w.pool.free, m)
	return packets
}

// flush posts what this turn has queued, one chain for each connection. Silence counts as a
// stall only once every acknowledgement has been collected: the pause may have been our own.
func (w *Worker) flush(allAcknowledged bool) {
	if w.datagramsUp {
		w.flushDatagrams()
	}
	if len(w.busy) == 0 {
		return
	}
	stallTimeout := w.path.cfg.StallTimeout
	w.busy = slices.DeleteFunc(w.busy, func(c *Conn) bool {
		switch {
		case c.phase > quiescing:
		case c.queued == 0 && c.phase == quiescing:
			w.halt(c, Quiet, nil)
		case allAcknowledged && c.posted > 0 && stallTimeout > 0 && w.now.Sub(c.lastProgress) >= stallTimeout:
			w.halt(c, Stalled, fmt.Errorf("the peer took nothing for %v: it is frozen, overloaded or cut off", stallTimeout))
		case c.unposted != nil:
			w.post(c)
		}
		c.isBusy = c.queued > 0
		return !c.isBusy
	})
	w.sendInUse.Store(int32(len(w.pool.messages) - 1 - len(w.pool.free)))
}

func (w *Worker) post(c *Conn) {
	chain := w.sends[:0]
	for m := c.unposted; m != nil && c.posted+len(chain) < sendDepth; m = m.next {
		chain = append(chain, verbs.Send{
			ID:  tag{request: requestSend, generation: c.generation, conn: c.index, slot: m.slot}.id(),
			Buf: m.buf[m.start:m.end], LKey: w.path.arena.lkey, Inline: m.end-m.start <= c.inlineBytes,
		})
	}
	if len(chain) == 0 {
		return
	}
	// The last completion speaks for those before it.
	chain[len(chain)-1].Signaled = true
	if c.posted == 0 {
		c.lastProgress = w.now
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
		count(&w.stats.Connected.Sent, packets, bytes, n)
		count(&c.peer.Flow.Sent, packets, bytes, n)
	}
	if err != nil {
		w.halt(c, Broken, err)
	}
}

func count(t *stats.Traffic, packets, bytes, messages int) {
	t.Packets.Add(uint64(packets))
	t.Bytes.Add(uint64(bytes))
	t.Messages.Add(uint64(messages))
}

// awaitsSends reports whether anything waits for an acknowledgement.
func (w *Worker) awaitsSends() bool {
	return slices.ContainsFunc(w.busy, func(c *Conn) bool { return c.unposted != nil || c.phase != running })
}

func (w *Worker) pollSends() int {
	if len(w.busy) == 0 && !w.strayCompletions {
		return 0
	}
	n := w.poll(w.send.cq)
	w.strayCompletions = w.strayCompletions && n == pollBatch
	for i := range w.completions[:n] {
		w.sendCompleted(&w.completions[i])
	}
	return n
}

func (w *Worker) poll(cq hca.CQ) int {
	n, err := cq.Poll(w.completions[:])
	if err != nil {
		w.fatal(fmt.Errorf("polling a completion queue: %w", err))
	}
	return n
}

func (w *Worker) sendCompleted(done *verbs.Completion) {
	t := tagOf(done.ID)
	c := w.connOf(t)
	if c == nil {
		w.stats.Count(stats.EventStaleCompletion)
		return
	}
	// A request that fails always completes, so the unsignalled ones before it succeeded.
	m := &w.pool.messages[t.slot-w.pool.first]
	for c.head != m {
		w.dequeue(c)
	}
	packets := w.dequeue(c)
	c.lastProgress = w.now
	if done.Status == verbs.StatusSuccess {
		c.heard.Add(1)
	} else {
		w.stats.TxDrops[stats.DropConnectionLost].Add(uint64(packets))
		w.failed(c, done.Status)
	}
	if c.phase == awaitingFlush && c.posted == 0 {
		w.destroy(c, stats.ReapFlushed)
	}
}

func (w *Worker) quiesce(c *Conn) {
	if c.phase != running {
		return
	}
	c.phase = quiescing
	w.detach(c)
	if c.queued == 0 {
		w.halt(c, Quiet, nil)
	}
}
