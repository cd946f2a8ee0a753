package sa

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"ipoibd/internal/rdma/mad"
	"ipoibd/internal/rdma/subnet"
	"ipoibd/internal/wire"
	"ipoibd/verbs"
)

var errNoBroadcast = errors.New("the broadcast group, whose parameters it needs, is not joined")

// group is the task of bringing the SA's view of a membership into line with the caller's.
// Its requests go one at a time, so that a leave cannot overtake a join.
type group struct {
	mgid   verbs.GID
	want   joinState // one state, or none
	owed   int       // answers; a join is needed while there are any
	joined joinState // the state that the caller was last told it has
	listed joinState // the states that the SA may have on record

	asked      joinState // the state in the latest request
	leaving    bool      // that request was a leave
	substitute bool      // full membership is being tried because send-only was refused
	scheduled  bool      // it is parked, in line or in flight
}

func (c *Client) broadcastGID() verbs.GID { return wire.Groups{PKey: c.cfg.Binding.PKey}.Broadcast() }

// Join implements subnet.Service.
func (c *Client) Join(now time.Time, mgid verbs.GID, sendOnly bool) {
	c.now = now
	g := c.groups[mgid]
	if g == nil {
		if len(c.groups) == maxGroups {
			c.answer(1, joinFailure(mgid, errTooMany))
			return
		}
		g = &group{mgid: mgid}
		c.groups[mgid] = g
	}
	g.owed++
	if !sendOnly || c.noSendOnly {
		g.want, g.substitute = fullMember, false
	} else if g.want == 0 {
		g.want = sendOnlyFullMember
	}
	c.schedule(g)
}

// Leave implements subnet.Service.
func (c *Client) Leave(now time.Time, mgid verbs.GID) {
	c.now = now
	c.answers = slices.DeleteFunc(c.answers, func(e subnet.Event) bool {
		return e.Type == subnet.JoinAnswered && e.GID == mgid
	})
	if g := c.groups[mgid]; g != nil {
		g.want, g.joined, g.owed, g.substitute = 0, 0, 0, false
		c.schedule(g)
	}
}

// Close implements subnet.Service.
func (c *Client) Close() error {
	var firstErr error
	for _, mgid := range slices.SortedFunc(maps.Keys(c.groups), func(a, b verbs.GID) int { return bytes.Compare(a[:], b[:]) }) {
		for _, state := range []joinState{fullMember, sendOnlyFullMember} {
			if c.groups[mgid].listed&state != 0 {
				firstErr = cmp.Or(firstErr, c.send(c.memberRequest(mad.MethodDelete, mgid, state)))
			}
		}
	}
	c.Reset(c.cfg.Binding.Attr)
	return firstErr
}

func (c *Client) schedule(g *group) {
	if !g.scheduled {
		g.scheduled = true
		c.line = append(c.line, g)
	}
	c.startWaiting()
}

func (c *Client) memberRequest(method mad.Method, mgid verbs.GID, state joinState) *message {
	r := &memberRecord{mgid: mgid, portGID: c.cfg.Binding.GID.GID, state: state, route: route{pkey: subnet.PKeyFor(mgid, c.cfg.Binding.PKey)}}
	request := &message{method: method, mask: memberIdentity, record: r}
	if method == mad.MethodSet && mgid != c.broadcastGID() {
		// The group may not exist yet (RFC 4391 §10).
		r.route, r.qkey = c.broadcast.route, c.broadcast.qkey
		r.lid, r.lifetime = 0, 0
		r.mtuSelector, r.rateSelector = selectExactly, selectExactly
		request.mask |= memberParameters
	}
	return request
}

func (g *group) next(c *Client) *message {
	isBroadcast := g.mgid == c.broadcastGID()
	if g.owed > 0 && !isBroadcast && c.broadcast == nil {
		if b := c.groups[c.broadcastGID()]; b != nil && b.owed > 0 {
			c.parked = append(c.parked, g)
			return nil
		}
		g.refuse(c, errNoBroadcast)
	}
	if g.owed > 0 {
		g.asked, g.leaving = g.want, false
		g.listed |= g.want
		return c.memberRequest(mad.MethodSet, g.mgid, g.asked)
	}
	if isBroadcast { // joined, failed or left: the others need wait no longer
		c.line = append(c.line, c.parked...)
		c.parked = nil
	}
	if excess := g.listed &^ g.want; excess != 0 {
		// One state at a time: the SA refuses to leave a set that holds any state it lacks.
		g.asked, g.leaving = excess&-excess, true
		return c.memberRequest(mad.MethodDelete, g.mgid, g.asked)
	}
	g.scheduled = false
	if g.want == 0 {
		delete(c.groups, g.mgid)
	}
	return nil
}

// awaited reports whether the latest request is the join that the caller is waiting for.
func (g *group) awaited() bool { return !g.leaving && g.owed > 0 && g.asked == g.want }

func (g *group) succeed(c *Client, answer record) bool {
	r, ok := answer.(*memberRecord)
	switch {
	case !ok || r.mgid != g.mgid:
		return false
	case g.leaving:
		g.listed &^= g.asked
	case !r.validMTU() || r.lid < firstGroupLID || r.lid == permissiveLID:
		return false
	case r.state&g.asked == 0: // an SA that ignores the states it does not know
		g.fail(c, refusalError(statusInvalid))
	case g.awaited():
		if g.mgid == c.broadcastGID() {
			c.broadcast = r
		}
		c.noSendOnly = c.noSendOnly || g.substitute
		c.answer(g.owed, subnet.Event{Type: subnet.JoinAnswered, GID: g.mgid, Path: c.pathTo(g.mgid, r.route), QKey: r.qkey})
		g.owed, g.joined, g.substitute = 0, g.want, false
	}
	return true
}

func (g *group) fail(c *Client, err error) {
	var refusal refusalError
	refused := errors.As(err, &refusal) && !refusal.temporary()
	if g.leaving || refused && g.asked != g.joined {
		g.listed &^= g.asked
	}
	switch {
	case !g.awaited():
	case refused && g.asked == sendOnlyFullMember:
		// Full membership also creates the group and lets us send. What it draws to the
		// port is dropped there, since no queue pair is attached.
		g.want, g.substitute = fullMember, true
	default:
		g.refuse(c, err)
	}
}

// refuse fails the joins that are waiting, and keeps what an earlier one gained.
func (g *group) refuse(c *Client, err error) {
	c.answer(g.owed, joinFailure(g.mgid, err))
	g.owed, g.want, g.substitute = 0, g.joined, false
}

func joinFailure(mgid verbs.GID, err error) subnet.Event {
	return subnet.Event{Type: subnet.JoinAnswered, GID: mgid, Err: fmt.Errorf("join %v: %w", mgid, err)}
}
