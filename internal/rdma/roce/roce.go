// Package roce is the subnet.Service of a RoCE port, which has no subnet administrator: it
// computes paths, and joins groups at the IP layer.
package roce

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/rdma/subnet"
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

type service struct {
	binding          hca.Binding
	qkey             verbs.QKey
	trafficClass, sl uint8
	ip               Membership

	joined  []verbs.GID    // as a receiver
	answers []subnet.Event // one for each request since the last Poll
	askedAt time.Time
}

// New returns the Service of a RoCE port, which answers each request at the next Poll.
// Every node of the link must be given the same qkey.
func New(b hca.Binding, qkey verbs.QKey, trafficClass, sl uint8, ip Membership) subnet.Service {
	return &service{binding: b, qkey: qkey, trafficClass: trafficClass, sl: sl, ip: ip}
}

func (r *service) FindPath(now time.Time, port verbs.GID) {
	answer := subnet.Event{Type: subnet.PathAnswered, GID: port}
	if port.IsMulticast() || port.Addr().IsUnspecified() {
		answer.Err = fmt.Errorf("%v is not the GID of a port", port)
	} else if answer.Err = r.checkFamily(port); answer.Err == nil {
		answer.Path = r.path(port, 0, roceHopLimit)
	}
	r.answer(now, answer)
}

func (r *service) Join(now time.Time, group verbs.GID, sendOnly bool) {
	err := r.checkFamily(group)
	if err == nil && !sendOnly && !slices.Contains(r.joined, group) {
		if err = r.ip.Join(group); err == nil {
			r.joined = append(r.joined, group)
		}
	}
	answer := subnet.Event{Type: subnet.JoinAnswered, GID: group, Err: err}
	if err == nil {
		answer.Path, answer.QKey = r.path(group, roceGroupLID, roceGroupHopLimit), r.qkey
	}
	r.answer(now, answer)
}

// checkFamily refuses what one IP header cannot hold.
func (r *service) checkFamily(to verbs.GID) error {
	if from := r.binding.GID.GID.Addr(); from.Is4() != to.Addr().Is4() {
		return fmt.Errorf("%v cannot be reached from %v: choose a source GID of the same IP version", to.Addr(), from)
	}
	return nil
}

func (r *service) path(to verbs.GID, lid verbs.LID, hopLimit uint8) subnet.Path {
	return subnet.Path{
		Vector: verbs.AddressVector{
			Port: r.binding.Port, DLID: lid, SL: r.sl,
			Global: true, DGID: to, GIDIndex: r.binding.GID.Index,
			HopLimit: hopLimit, TrafficClass: r.trafficClass,
		},
		MTU:            r.binding.Attr.MTU,
		PacketLifetime: rocePacketLifetime,
	}
}

func (r *service) answer(now time.Time, e subnet.Event) {
	r.askedAt = now
	r.answers = append(r.answers, e)
}

func (r *service) Leave(_ time.Time, group verbs.GID) {
	r.answers = slices.DeleteFunc(r.answers, func(e subnet.Event) bool { return e.Type == subnet.JoinAnswered && e.GID == group })
	if i := slices.Index(r.joined, group); i >= 0 {
		r.joined = slices.Delete(r.joined, i, i+1)
		_ = r.ip.Leave(group) // at worst, packets arrive that no queue pair is attached to
	}
}

func (r *service) Reset(port verbs.PortAttr) {
	_ = r.Close() // as in Leave
	r.binding.Attr = port
}

func (r *service) Poll(time.Time) (subnet.Event, bool) {
	if len(r.answers) == 0 {
		return subnet.Event{}, false
	}
	e := r.answers[0]
	r.answers = r.answers[1:]
	return e, true
}

func (r *service) Deadline() time.Time {
	if len(r.answers) == 0 {
		return time.Time{}
	}
	return r.askedAt
}

func (r *service) Close() error {
	var err error
	for _, group := range r.joined {
		err = errors.Join(err, r.ip.Leave(group))
	}
	r.joined, r.answers = nil, nil
	return err
}
