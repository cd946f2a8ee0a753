package datapath

import (
	"fmt"

	"ipoibd/verbs"
)

const (
	mib = 1 << 20

	// slotSize holds the largest IP packet behind our headers, rounded up to cache lines.
	slotSize = 65536 + 256

	// A worker's pools of send and of receive slots each stay between these.
	minPoolSlots, maxPoolSlots = 4, 192

	// ringFloor is the slots that each inbound connection owns in ring mode, whatever the others do.
	ringFloor = 2
	// defaultRingDepth is how far a busy ring grows, out of its worker's receive pool.
	defaultRingDepth = 96
	// defaultRings is how many rings have their floor reserved unless told a budget.
	defaultRings = 1024

	// datagramSize takes any datagram that a fabric can deliver, so that none is an error.
	datagramSize               = verbs.GRHLen + 4096
	minDatagrams, maxDatagrams = 32, 512 // in each direction

	// defaultPoolBytes is the budget for everything but the rings' floors.
	defaultPoolBytes = 120 * mib

	// What an adapter's provider locks on its own: the queues of a connection in each
	// direction with their completion entries, and those of a worker. SoftRoCE locks none.
	queueBytesPerConnection = 32 << 10
	queueBytesPerWorker     = 128 << 10
)

// Budget is what the operator and the system allow.
type Budget struct {
	Memory         int // bytes to register; zero: the default
	LockLimit      int // RLIMIT_MEMLOCK; zero: none
	ReceiveBuffers int // the depth of an SRQ, or the most of a ring; zero: as fits
	MaxConnections int // in each direction
}

// Plan is how the registered memory is shared out:
//
//	Bytes = workers × (SendSlots + ReceiveSlots) × slotSize
//	      + InboundLimit × ringFloor × slotSize       (with rings)
//	      + 2 × datagrams × datagramSize
type Plan struct {
	SRQ                         bool
	Bytes                       int
	SendSlots, ReceiveSlots     int // of each worker
	InboundLimit, OutboundLimit int
	// Squeezed says that the lock limit made the plan smaller than it was asked to be.
	Squeezed bool

	workers   int
	ringDepth int
	datagrams int
}

type demand struct {
	workers        int
	srq, datagrams bool
}

func makePlan(b Budget, dev verbs.DeviceAttr, d demand) (Plan, error) {
	least := Plan{SRQ: d.srq, workers: d.workers, SendSlots: minPoolSlots, ReceiveSlots: minPoolSlots, InboundLimit: d.workers}
	if d.datagrams {
		least.datagrams = minDatagrams
	}
	if b.Memory != 0 && b.Memory < least.size() {
		return Plan{}, fmt.Errorf("--workers %d needs %d bytes of buffers, and --memory allows %d: raise it, or lower --workers",
			d.workers, least.size(), b.Memory)
	}

	// Every request that can be outstanding needs room in a completion queue, and each
	// direction leaves the other half of the device's queue pairs.
	connections := min(b.MaxConnections, (dev.MaxQP-d.workers-1)/2,
		(dev.MaxCQE-maxDatagrams-cqSlack)/(2*(ringFloor+1)))
	plan := fitPlan(b, dev, d, b.Memory, connections)
	if b.LockLimit == 0 {
		return plan, nil
	}

	queues, fewer := 0, connections
	if !dev.SoftRoCE {
		fewer = min(connections, max(b.LockLimit/4/queueBytesPerConnection, d.workers))
		queues = fewer*queueBytesPerConnection + d.workers*queueBytesPerWorker
	}
	const page = 64 << 10 // the largest that the kernel may round up to
	room := (b.LockLimit - queues) / page * page
	if plan.Bytes <= room && fewer == connections {
		return plan, nil
	}
	if room < least.size() {
		return Plan{}, fmt.Errorf("--workers %d needs %d bytes of locked memory, and the limit allows %d: "+
			"raise it with LimitMEMLOCK= in the unit or with ulimit -l", d.workers, least.size()+queues+page, b.LockLimit)
	}
	plan = fitPlan(b, dev, d, min(room, plan.Bytes), fewer)
	plan.Squeezed = true
	return plan, nil
}

// fitPlan shares out memory bytes, which hold at least the smallest plan, or the default if zero.
func fitPlan(b Budget, dev verbs.DeviceAttr, d demand, memory, connections int) Plan {
	p := Plan{
		SRQ: d.srq, workers: d.workers, InboundLimit: connections, OutboundLimit: connections,
		SendSlots: minPoolSlots, ReceiveSlots: minPoolSlots,
	}
	pools := memory
	switch {
	case memory == 0:
		pools = defaultPoolBytes
	case !d.srq:
		// The floors may take two thirds: the rest keeps the busy rings fast.
		pools = memory - max(min(connections*ringFloor*slotSize, memory*2/3), d.workers*ringFloor*slotSize)
	}
	poolBytes := func(slots int) int { return d.workers * slots * slotSize }
	if d.datagrams {
		spare := pools - poolBytes(2*minPoolSlots)
		p.datagrams = min(max(spare/4/(2*datagramSize), minDatagrams), maxDatagrams)
	}
	slots := max((pools-2*p.datagrams*datagramSize)/poolBytes(1), 2*minPoolSlots)
	p.SendSlots = min(slots/2, maxPoolSlots)
	p.ReceiveSlots = p.SendSlots
	p.ringDepth = min(defaultRingDepth, dev.MaxQPWR)

	if d.srq {
		if b.ReceiveBuffers != 0 {
			p.ReceiveSlots = min(b.ReceiveBuffers, slots-minPoolSlots)
			p.SendSlots = min(slots-p.ReceiveSlots, maxPoolSlots)
		}
		p.ReceiveSlots = min(p.ReceiveSlots, dev.MaxSRQWR, dev.MaxCQE-connections-p.datagrams-cqSlack)
	} else {
		if b.ReceiveBuffers != 0 {
			p.ringDepth = min(max(b.ReceiveBuffers, ringFloor), dev.MaxQPWR)
		}
		p.InboundLimit = 0
		rings := defaultRings
		if memory != 0 {
			rings = (memory - p.size()) / (ringFloor * slotSize)
		}
		p.InboundLimit = min(connections, rings)
	}
	p.Bytes = p.size()
	return p
}

// ReceiveTotal returns the number of slots that connections receive into.
func (p Plan) ReceiveTotal() int { return p.workers*p.ReceiveSlots + p.floorSlots() }

// SendTotal returns the number of slots that connections send from.
func (p Plan) SendTotal() int { return p.workers * p.SendSlots }

func (p Plan) floorSlots() int {
	if p.SRQ {
		return 0
	}
	return p.InboundLimit * ringFloor
}

func (p Plan) size() int {
	return (p.SendTotal()+p.ReceiveTotal())*slotSize + 2*p.datagrams*datagramSize
}

// cqSlack is room for drain markers of the drain queue pair and the like.
const cqSlack = 2 * maxPoolSlots

// recvCQSize counts every buffer twice, since one may be posted again while a completion from
// a discarded queue pair still waits, and one marker for each inbound connection.
func (p Plan) recvCQSize() int {
	return 2*(p.ReceiveSlots+p.floorSlots()+p.InboundLimit) + p.datagrams + cqSlack
}

// The arena holds each worker's send and receive pools, then the floors, then the datagrams.

func (p Plan) firstSendSlot(worker int) slot { return slot(worker * (p.SendSlots + p.ReceiveSlots)) }

func (p Plan) firstReceiveSlot(worker int) slot { return p.firstSendSlot(worker) + slot(p.SendSlots) }

func (p Plan) firstFloorSlot(conn connIndex) slot {
	return p.firstSendSlot(p.workers) + slot(conn)*ringFloor
}

func (p Plan) datagramOffset() int { return (p.SendTotal() + p.ReceiveTotal()) * slotSize }

// slot numbers a buffer of slotSize bytes in the arena.
type slot uint32

// arena is the one registered region.
type arena struct {
	bytes []byte
	lkey  verbs.LKey
}

func (a arena) slot(s slot) []byte {
	start := int(s) * slotSize
	return a.bytes[start : start+slotSize : start+slotSize]
}
