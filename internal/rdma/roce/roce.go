package subnet

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"ipoibd/internal/rdma/hca"
	"ipoibd/verbs"
)

// What a subnet administrator would say, if RoCE had one.
const (
	roceHopLimit       = 64
	roceGroupHopLimit  = 1 // IPoIB's groups have link-local scope
	rocePacketLifetime = 16
	roceGroupLID       = 0xc000 // never on the wire, but attaching wants a multicast LID
)

// Membership joins groups at the IP layer, without which the network device behind a RoCE
// port drops their packets before the port sees them.
type Membership interface {
	Join(group verbs.GID) error
	Leave(group verbs.GID) error
}

type roce struct {
	binding          hca.Binding
	qkey             verbs.QKey
	trafficClass, sl uint8
	ip               Membership

	joined  []verbs.GID // as a receiver
	answers []Event     // one for each request since the last Poll
	askedAt time.Time
}

// NewRoCE returns the Service of a RoCE port, which answers each request at the next Poll.
// Every node of the link must be given the same qkey.
func NewRoCE(b hca.Binding, qkey verbs.QKey, trafficClass, sl uint8, ip Membership) Service {
	return &roce{binding: b, qkey: qkey, trafficClass: trafficClass, sl: sl, ip: ip}
}

func (r *roce) FindPath(now time.Time, port verbs.GID) {
	answer := Event{Type: PathAnswered, GID: port}
	if port.IsMulticast() || port.Addr().IsUnspecified() {
		answer.Err = fmt.Errorf("%v is not the GID of a port", port)
	} else if answer.Err = r.checkFamily(port); answer.Err == nil {
		answer.Path = r.path(port, 0, roceHopLimit)
	}
	r.answer(now, answer)
}

func (r *roce) Join(now time.Time, group verbs.GID, sendOnly bool) {
	err := r.checkFamily(group)
	if err == nil && !sendOnly && !slices.Contains(r.joined, group) {
		if err = r.ip.Join(group); err == nil {
			r.joined = append(r.joined, group)
		}
	}
	answer := Event{Type: JoinAnswered, GID: group, Err: err}
	if err == nil {
		answer.Path, answer.QKey = r.path(group, roceGroupLID, roceGroupHopLimit), r.qkey
	}
	r.answer(now, answer)
}

// checkFamily refuses what one IP header cannot hold.
func (r *roce) checkFamily(to verbs.GID) error {
	if from := r.binding.GID.GID.Addr(); from.Is4() != to.Addr().Is4() {
		return fmt.Errorf("%v cannot be reached from %v: choose a source GID of the same IP version", to.Addr(), from)
	}
	return nil
}

func (r *roce) path(to verbs.GID, lid verbs.LID, hopLimit uint8) Path {
	return Path{
		Vector: verbs.AddressVector{
			Port: r.binding.Port, DLID: lid, SL: r.sl,
			Global: true, DGID: to, GIDIndex: r.binding.GID.Index,
			HopLimit: hopLimit, TrafficClass: r.trafficClass,
		},
		MTU:            r.binding.Attr.MTU,
		PacketLifetime: rocePacketLifetime,
	}
}

func (r *roce) answer(now time.Time, e Event) {
	r.askedAt = now
	r.answers = append(r.answers, e)
}

func (r *roce) Leave(_ time.Time, group verbs.GID) {
	r.answers = slices.DeleteFunc(r.answers, func(e Event) bool { return e.Type == JoinAnswered && e.GID == group })
	if i := slices.Index(r.joined, group); i >= 0 {
		r.joined = slices.Delete(r.joined, i, i+1)
		_ = r.ip.Leave(group) // at worst, packets arrive that no queue pair is attached to
	}
}

func (r *roce) Reset(port verbs.PortAttr) {
	_ = r.Close() // as in Leave
	r.binding.Attr = port
}

func (r *roce) Poll(time.Time) (Event, bool) {
	if len(r.answers) == 0 {
		return Event{}, false
	}
	e := r.answers[0]
	r.answers = r.answers[1:]
	return e, true
}

func (r *roce) Deadline() time.Time {
	if len(r.answers) == 0 {
		return time.Time{}
	}
	return r.askedAt
}

func (r *roce) Close() error {
	var err error
	for _, group := range r.joined {
		err = errors.Join(err, r.ip.Leave(group))
	}
	r.joined, r.answers = nil, nil
	return err
}
