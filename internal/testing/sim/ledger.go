package sim

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"ipoibd/internal/packet"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/testing/fake"
	"ipoibd/internal/wire"
)

// Every packet is TCP. Each of its segments begins with the packet's number and its own, and
// goes on with noise that those decide, so a segment can be judged wherever it turns up.
const (
	tcpHeaderLen  = 20
	tcpChecksumAt = 16
	stampLen      = 8
	leastSize     = 40 + tcpHeaderLen + stampLen
)

var noise = func() []byte {
	b := make([]byte, 1<<17)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

// flow is a stream of packets that must stay in order.
type flow struct {
	from, to *machine // to is nil for the multicast group
	worker   int
	family   int // an index of machine.overlay
}

// byDatagram reports whether the fabric itself may lose or repeat the flow's packets.
func (f flow) byDatagram() bool { return f.to == nil || f.from.cfg.CM != f.to.cfg.CM }

// mtu is the longest packet that the flow should carry.
func (f flow) mtu() int {
	if f.byDatagram() {
		return min(f.from.cfg.MTU, f.from.link.mtu.Bytes()-wire.HeaderLen)
	}
	return min(f.from.cfg.MTU, f.to.cfg.MTU)
}

// record is the fate of one packet.
type record struct {
	flow
	sentAt             time.Duration
	segments, size     int      // the size is that of each segment's payload
	readBy             *opening // nil while it is in the TUN queue
	arrived, delivered int      // segments
}

// arrival is a message that an adapter has acknowledged.
type arrival struct {
	at       *opening
	segments []stamp
}

type stamp struct{ packet, segment uint32 }

// ledger follows every packet from one host to the other.
type ledger struct {
	packets   []*record
	arrivals  []arrival
	delivered map[stamp]bool
	last      map[stream]stamp
	scratch   []byte
}

// stream is a flow for one life of its sender.
type stream struct {
	flow
	sender *opening
}

// queue is a TUN queue that keeps the ledger.
type queue struct {
	fake.Queue
	opening *opening
	waiting []*record
}

func newQueue(o *opening) *queue {
	q := &queue{opening: o}
	q.OnWrite = func(frame []byte) error {
		o.machine.noteDelivery(o.machine, frame)
		return nil
	}
	return q
}

func (q *queue) Read(into []byte) (int, error) {
	n, err := q.Queue.Read(into)
	if err == nil {
		q.waiting[0].readBy, q.waiting = q.opening, q.waiting[1:]
	}
	return n, err
}

// send has the host send segments of the given size as one packet. It returns nil if the
// interface has no carrier.
func (w *world) send(f flow, size, segments int) *record {
	o := f.from.opening
	if o == nil {
		return nil
	}
	source, destination := f.from.overlay[f.family], group
	if f.to != nil {
		destination = f.to.overlay[f.family]
	}
	ipLen := 20 + 20*f.family
	r := &record{flow: f, sentAt: w.age(), segments: segments, size: size - ipLen - tcpHeaderLen}
	frame := make([]byte, packet.OffloadLen+ipLen+tcpHeaderLen, packet.OffloadLen+size*segments)
	for i := range uint32(segments) {
		frame = appendSegment(frame, stamp{uint32(len(w.ledger.packets)), i}, r.size)
	}
	pkt := frame[packet.OffloadLen:]
	putIPHeader(pkt, source, destination)
	tcp := pkt[ipLen:]
	tcp[12], tcp[13] = tcpHeaderLen/4<<4, 0x10
	pseudo := packet.PseudoHeader(source, destination, unix.IPPROTO_TCP, len(tcp))
	if f.from.cfg.Offload {
		binary.BigEndian.PutUint16(tcp[tcpChecksumAt:], ^packet.Checksum(nil, pseudo))
		offload := packet.Offload{Flags: packet.FlagPartial, ChecksumStart: uint16(ipLen), ChecksumOffset: tcpChecksumAt}
		if segments > 1 {
			offload.GSOType = [...]uint8{packet.GSOTCP4, packet.GSOTCP6}[f.family]
			offload.HeaderLen, offload.SegmentSize = uint16(ipLen+tcpHeaderLen), uint16(r.size)
		}
		offload.Put(frame)
	} else {
		binary.BigEndian.PutUint16(tcp[tcpChecksumAt:], packet.Checksum(tcp, pseudo))
	}

	w.ledger.packets = append(w.ledger.packets, r)
	q := o.queues[f.worker]
	q.waiting = append(q.waiting, r)
	q.SendFrame(frame)
	f.from.stir()
	return r
}

func putIPHeader(pkt []byte, source, destination netip.Addr) {
	if source.Is6() {
		pkt[0], pkt[6], pkt[7] = 0x60, unix.IPPROTO_TCP, 64
		binary.BigEndian.PutUint16(pkt[4:], uint16(len(pkt)-40))
		copy(pkt[8:], source.AsSlice())
		copy(pkt[24:], destination.AsSlice())
		return
	}
	const dontFragment = 0x40
	pkt[0], pkt[6], pkt[8], pkt[9] = 0x45, dontFragment, 64, unix.IPPROTO_TCP
	binary.BigEndian.PutUint16(pkt[2:], uint16(len(pkt)))
	copy(pkt[12:], source.AsSlice())
	copy(pkt[16:], destination.AsSlice())
	binary.BigEndian.PutUint16(pkt[10:], packet.Checksum(pkt[:20], 0))
}

func appendSegment(b []byte, s stamp, size int) []byte {
	b = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(b, s.packet), s.segment)
	return append(b, s.noise(size)...)
}

func (s stamp) noise(size int) []byte {
	return noise[uint16(s.packet*7919+s.segment*31):][:size-stampLen]
}

// stamps returns the segments in a packet, or false unless it is wholly made of ours.
func (l *ledger) stamps(pkt []byte) (stamps []stamp, ok bool) {
	header, ok := packet.Parse(pkt)
	if !ok || header.Protocol != unix.IPPROTO_TCP {
		return nil, false
	}
	ipLen := 20
	if header.Source.Is6() {
		ipLen = 40
	}
	for payload := pkt[min(len(pkt), ipLen+tcpHeaderLen):]; len(payload) > 0; {
		if len(payload) < stampLen {
			return nil, false
		}
		s := stamp{binary.BigEndian.Uint32(payload), binary.BigEndian.Uint32(payload[4:])}
		if int(s.packet) >= len(l.packets) {
			return nil, false
		}
		size := l.packets[s.packet].size
		if len(payload) < size || !bytes.Equal(payload[stampLen:size], s.noise(size)) {
			return nil, false
		}
		stamps, payload = append(stamps, s), payload[size:]
	}
	return stamps, len(stamps) > 0
}

// noteArrival passes the packets in a message from their sender's care to the receiver's.
func (w *world) noteArrival(at *opening, message []byte) {
	l, a := &w.ledger, arrival{at: at}
	switch typ, payload, ok := wire.ParseHeader(message); {
	case !ok:
	case typ != wire.TypeExtension:
		a.segments, _ = l.stamps(payload)
	case wire.ExtensionKind(message) == wire.KindRecords:
		for record, rest, ok := wire.NextRecord(payload); ok; record, rest, ok = wire.NextRecord(rest) {
			stamps, _ := l.stamps(record[min(len(record), packet.OffloadLen):])
			a.segments = append(a.segments, stamps...)
		}
	}
	for _, s := range a.segments {
		l.packets[s.packet].arrived++
	}
	l.arrivals = append(l.arrivals, a)
}

// noteDelivery judges a frame that a node gives its host.
func (w *world) noteDelivery(to *machine, frame []byte) {
	l := &w.ledger
	l.scratch = append(l.scratch[:0], frame[packet.OffloadLen:]...)
	pkt := l.scratch
	header, ok := packet.Parse(pkt)
	if ok && (header.Protocol != unix.IPPROTO_TCP || !slices.ContainsFunc(overlayPrefixes[:], func(p netip.Prefix) bool {
		return p.Contains(header.Source)
	})) {
		return // an ICMP error, or a stranger's garbage that happens to be IP
	}
	stamps, ok := l.stamps(pkt)
	if !ok {
		w.failf("%v delivered a damaged packet of %d bytes: %+v", to, len(pkt), header)
	}
	r := l.packets[stamps[0].packet]
	tcp := pkt[20+20*r.family:]
	if !packet.FinishChecksum(packet.ParseOffload(frame), pkt) ||
		packet.Checksum(tcp, packet.PseudoHeader(header.Source, header.Destination, header.Protocol, len(tcp))) != 0 {
		w.failf("%v delivered a packet with a wrong checksum", to)
	}
	if r.to != to && r.to != nil {
		w.failf("%v delivered a packet from %v that was for %v", to, r.from, r.to)
	}
	if l.delivered == nil {
		l.delivered, l.last = map[stamp]bool{}, map[stream]stamp{}
	}
	for _, s := range stamps {
		key := stream{r.flow, r.readBy}
		last, seen := l.last[key]
		if seen && !r.byDatagram() && (s.packet < last.packet || s.packet == last.packet && s.segment <= last.segment) {
			w.failf("%v delivered %+v from %v, sent at %v, after %+v", to, s, r.from, r.sentAt, last)
		}
		l.last[key], l.delivered[s] = s, true
		r.delivered++
	}
}

// audit checks, once all nodes are closed, that each has counted what was lost in its care.
// A sender answers for a packet until it arrives, and the receiver from then on. A message
// that a receiver drops unopened counts once, whatever it holds.
func (w *world) audit() {
	unsent, unopened := map[*opening]uint64{}, map[*opening]uint64{}
	for _, r := range w.ledger.packets {
		if r.readBy != nil && !r.byDatagram() && r.arrived < r.segments {
			unsent[r.readBy]++
		}
	}
	for _, a := range w.ledger.arrivals {
		for _, s := range a.segments {
			if !w.ledger.delivered[s] {
				unopened[a.at]++
				break
			}
		}
	}
	for _, m := range w.machines {
		for i, o := range m.openings {
			tx, rx := total(o.stats.TxDrops[:]), total(o.stats.RxDrops[:])-o.stats.RxDrops[stats.DropOwnMulticast].Load()
			if !o.crashed && (unsent[o] > tx || unopened[o] > rx && !o.blind) {
				w.failf("%v, in its life %d, lost %d packets in sending and counted %d, and %d messages in receiving and counted %d",
					m, i+1, unsent[o], tx, unopened[o], rx)
			}
		}
	}
}

func total(counters []atomic.Uint64) (sum uint64) {
	for i := range counters {
		sum += counters[i].Load()
	}
	return sum
}
