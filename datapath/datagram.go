package datapath

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/wire"
	"ipoibd/verbs"
)

// datagramChain is the most datagrams that are posted at once.
const datagramChain = 32

// Destination is a port or a group that datagrams can be sent to.
type Destination struct {
	ah  hca.AH
	qpn verbs.QPN
	mtu int // the longest IP packet

	// Under datagrams.mu.
	closed   bool
	lastSend uint64
}

// MTU returns the size of the longest IP packet that one datagram carries.
func (d *Destination) MTU() int { return d.mtu }

// datagrams is the interface's one UD queue pair (RFC 4755 §3.1). The first worker receives
// on it. Anyone may send, under the lock, by copying into a ring of buffers.
type datagrams struct {
	path *Path
	qp   hca.QP

	mu      sync.Mutex
	cq      hca.CQ
	qkey    verbs.QKey
	chain   []verbs.Send // not yet posted
	chainTo *Destination
	// Sends are numbered; send n uses buffer n modulo the ring's size.
	queued, completed uint64
	destinations      []*Destination // whose address handle exists
	closing           int            // how many of those are closed
	stuck             bool           // waiting for room has proved useless
	failed            bool           // Fatal has been reported
	done              [datagramChain]verbs.Completion
}

func (d *datagrams) open(recvCQ hca.CQ) (err error) {
	cfg, depth := d.path.cfg, max(d.path.plan.datagrams, 1)
	if d.cq, err = cfg.Device.CreateCQ(depth, nil); err != nil {
		return err
	}
	d.qp, err = cfg.Device.CreateQP(hca.QPConfig{
		Type: verbs.UD, SendCQ: d.cq, RecvCQ: recvCQ,
		Capacity: verbs.QPCapacity{SendDepth: depth, RecvDepth: max(d.path.plan.datagramReceives, 1)},
	})
	return err
}

// StartDatagrams brings the UD queue pair up, once the broadcast group has given the Q_Key.
// No Destination may exist before.
func (p *Path) StartDatagrams(qkey verbs.QKey) error {
	d, binding := p.datagrams, p.cfg.Binding
	d.qkey = qkey
	for _, state := range []verbs.QPState{verbs.StateInit, verbs.StateRTR, verbs.StateRTS} {
		attr := verbs.QPAttr{State: state, Port: binding.Port, PKeyIndex: binding.PKeyIndex, QKey: qkey}
		if err := d.qp.Modify(attr); err != nil {
			return fmt.Errorf("starting the datagram queue pair with Q_Key %#x: %w", qkey, err)
		}
	}
	var recvs []verbs.Recv
	for i := range slot(p.plan.datagramReceives) {
		recvs = append(recvs, d.receiveRequest(i))
	}
	_, err := d.qp.PostRecv(recvs)
	return err
}

// buffer returns a datagram buffer: receive buffers come first, then the send ring.
func (d *datagrams) buffer(i int) []byte {
	start := d.path.plan.datagramOffset() + i*datagramSize
	return d.path.arena.bytes[start : start+datagramSize]
}

func (d *datagrams) receiveRequest(i slot) verbs.Recv {
	buf := d.buffer(int(i))
	buf[0] = 0 // an adapter leaves it alone in front of an IPv4 header
	return verbs.Recv{ID: tag{request: requestDatagramRecv, slot: i}.id(), Buf: buf, LKey: d.path.arena.lkey}
}

func (d *datagrams) close() error {
	err := closeAll(d.qp)
	for _, to := range d.destinations {
		err = errors.Join(err, to.ah.Close())
	}
	return errors.Join(err, closeAll(d.cq))
}

// QPN returns the number of the UD queue pair, which is part of our link address.
func (p *Path) QPN() verbs.QPN { return p.datagrams.qp.QPN() }

// Attach has the datagrams of a group delivered to us.
func (p *Path) Attach(group verbs.GID, lid verbs.LID) error { return p.datagrams.qp.Attach(group, lid) }

// Detach undoes Attach.
func (p *Path) Detach(group verbs.GID, lid verbs.LID) error { return p.datagrams.qp.Detach(group, lid) }

// NewDestination prepares the way to a queue pair or a group, whose wire takes mtu.
func (p *Path) NewDestination(way verbs.AddressVector, qpn verbs.QPN, mtu verbs.MTU) (*Destination, error) {
	ah, err := p.cfg.Device.CreateAH(way)
	if err != nil {
		return nil, err
	}
	to := &Destination{ah: ah, qpn: qpn, mtu: min(mtu, verbs.MTU4096).Bytes() - wire.HeaderLen}
	d := p.datagrams
	d.mu.Lock()
	defer d.mu.Unlock()
	d.destinations = append(d.destinations, to)
	return to, nil
}

// CloseDestination refuses further datagrams for to. Its address handle goes in a later
// CollectDatagrams, once the last of them has left.
func (p *Path) CloseDestination(to *Destination) {
	d := p.datagrams
	d.mu.Lock()
	defer d.mu.Unlock()
	to.closed = true
	d.closing++
}

// CollectDatagrams frees closed destinations, and reports whether some must wait for another call.
func (p *Path) CollectDatagrams() (again bool) {
	d := p.datagrams
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closing == 0 {
		return false
	}
	d.post()
	d.collect()
	d.destinations = slices.DeleteFunc(d.destinations, func(to *Destination) bool {
		free := to.closed && to.lastSend <= d.completed && to.ah.Close() == nil
		if free {
			d.closing--
		}
		return free
	})
	return d.closing > 0
}

// SendDatagram sends an ARP or ND message.
func (p *Path) SendDatagram(to *Destination, typ wire.EtherType, payload []byte) {
	d := p.datagrams
	d.mu.Lock()
	defer d.mu.Unlock()
	d.queue(to, typ, payload)
	d.post()
}

// queue adds one datagram to the chain, or counts why it cannot.
func (d *datagrams) queue(to *Destination, typ wire.EtherType, payload []byte) bool {
	drops := &d.path.cfg.Stats.TxDrops
	if to != d.chainTo || len(d.chain) == datagramChain {
		d.post()
	}
	if d.room() == 0 {
		d.post()
		d.collect()
	}
	switch {
	case to.closed:
		drops[stats.DropUnreachable].Add(1)
	case len(payload) > to.mtu:
		drops[stats.DropTooBig].Add(1)
	case d.room() == 0:
		drops[stats.DropQueueFull].Add(1)
	default:
		ring := d.path.plan.datagrams
		buf := d.buffer(d.path.plan.datagramReceives + int(d.queued%uint64(ring)))
		wire.PutHeader(buf, typ)
		n := wire.HeaderLen + copy(buf[wire.HeaderLen:], payload)
		d.queued++
		d.chainTo = to
		d.chain = append(d.chain, verbs.Send{ID: verbs.WRID(d.queued), Buf: buf[:n], LKey: d.path.arena.lkey})
		return true
	}
	return false
}

func (d *datagrams) room() int { return d.path.plan.datagrams - int(d.queued-d.completed) }

func (d *datagrams) post() {
	if len(d.chain) == 0 {
		return
	}
	d.chain[len(d.chain)-1].Signaled = true
	n, err := d.qp.PostSendTo(d.chainTo.ah, d.chainTo.qpn, d.qkey, d.chain)
	d.chainTo.lastSend = d.queued
	if err != nil {
		d.fail(len(d.chain)-n, err)
	}
	d.chain = d.chain[:0]
}

func (d *datagrams) collect() {
	for d.completed < d.queued {
		n, err := d.cq.Poll(d.done[:])
		if err != nil {
			d.fail(0, err)
		}
		for _, done := range d.done[:n] {
			d.completed = uint64(done.ID)
			if done.Status != verbs.StatusSuccess {
				d.fail(1, fmt.Errorf("its completion says: %v", done.Status))
			}
		}
		if n < len(d.done) {
			return
		}
	}
}

// fail gives up on the queue pair, which sends nothing more after an error.
func (d *datagrams) fail(lost int, cause error) {
	d.path.cfg.Stats.TxDrops[stats.DropSendFailed].Add(uint64(lost))
	if !d.failed {
		d.failed = true
		d.path.outbox.post(Event{Type: Fatal, Err: fmt.Errorf("sending a datagram: %w", cause)})
	}
}

// short reports whether the next packet's pieces might not all fit.
func (d *datagrams) short() bool {
	if d.room() < d.path.plan.datagrams/2 {
		d.post()
		d.collect()
	}
	return d.room() < d.path.plan.datagrams/2
}
