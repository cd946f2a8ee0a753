package fake

import (
	"time"

	"ipoibd/verbs"
)

// Rate is the speed of a link, in bits a second.
type Rate int64

// Units of Rate.
const (
	Megabit Rate = 1e6
	Gigabit Rate = 1e9
)

// packetOverhead is what RoCE v2 over IPv4 adds to each packet, with Ethernet's preamble and gap.
const packetOverhead = 82

func (r Rate) timeFor(bytes int, mtu verbs.MTU) time.Duration {
	packets := max((bytes+mtu.Bytes()-1)/mtu.Bytes(), 1)
	return time.Duration(bytes+packets*packetOverhead) * 8 * time.Second / time.Duration(r)
}

// line says until when each direction of an adapter's link is taken.
type line struct{ out, in time.Time }

// launch has q's next message arrive, or on a wire with no rate a burst of them.
func (q *QP) launch() {
	f := q.fabric
	if f.wire.Rate == 0 || q.delivered == q.sends.len {
		q.after(f.delay(), (*QP).arrive)
		return
	}
	// A message travels while those before it do, so its delay counts from its posting.
	q.after(q.sends.at(q.delivered).postedAt.Add(f.delay()).Sub(f.callerTime()), (*QP).cross)
}

// cross gives q's next message its turn on the sender's link and the receiver's. The switch
// drops nothing: a full link holds its senders back, and they take turns message by message.
func (q *QP) cross() {
	f := q.fabric
	if f.wire.Rate == 0 || q.delivered == q.sends.len {
		q.arrive()
		return
	}
	s, way := q.sends.at(q.delivered), &q.attr.Path
	if s.to.ah != nil {
		way = &s.to.ah.vector
	}
	in := new(time.Time) // of a group, or of nobody
	if to := f.route(q.adapter, way); to != nil {
		in = &to.line.in
	}
	start := f.now
	for _, free := range [...]time.Time{q.adapter.line.out, *in} {
		if free.After(start) {
			start = free
		}
	}
	end := start.Add(f.wire.Rate.timeFor(len(s.bytes), q.adapter.port.MTU))
	q.adapter.line.out, *in = end, end
	q.after(end.Sub(f.now), (*QP).arrive)
}

func (q *QP) arrive() {
	if q.kind == verbs.UD {
		q.sendDatagrams()
	} else {
		q.attempt()
	}
}
