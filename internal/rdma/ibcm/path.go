package ibcm

import (
	"cmp"

	"ipoibd/internal/rdma/mad"
	"ipoibd/internal/rdma/subnet"
	"ipoibd/verbs"
)

const (
	// ackDelay is the code for how long an adapter is taken to need for an ACK: 134 ms.
	ackDelay = 15
	// roceHopLimit stands in for a REQ's hop limit of zero, which IP cannot carry.
	roceHopLimit = 64
)

// ackTimeoutFor returns a code that covers a round trip on path and the other adapter's delay.
func (m *CM) ackTimeoutFor(path subnet.Path) uint8 {
	return min(cmp.Or(m.cfg.AckTimeout, max(path.PacketLifetime+1, ackDelay)+1), maxTimeoutCode)
}

// withOurClass applies the configured quality of service.
func (m *CM) withOurClass(path subnet.Path) subnet.Path {
	if !m.cfg.Binding.Attr.InfiniBand {
		path.Vector.SL = cmp.Or(m.cfg.ServiceLevel, path.Vector.SL)
		path.Vector.TrafficClass = cmp.Or(m.cfg.TrafficClass, path.Vector.TrafficClass)
	}
	return path
}

// describePath writes c's path into its REQ.
func (m *CM) describePath(c *conn, r *req) {
	local, v := m.cfg.Binding, c.path.Vector
	r.pkey, r.mtu, r.ackTimeout = local.PKey, c.path.MTU, c.ackTimeout
	r.diallerGID, r.acceptorGID = local.GID.GID, v.DGID
	r.flowLabel, r.rate, r.trafficClass, r.hopLimit, r.sl = v.FlowLabel, v.StaticRate, v.TrafficClass, v.HopLimit, v.SL
	r.subnetLocal = v.HopLimit <= 1
	if r.subnetLocal {
		r.diallerLID, r.acceptorLID = local.Attr.LID|verbs.LID(v.SourcePathBits), v.DLID
	} else {
		r.diallerLID, r.acceptorLID = permissiveLID, permissiveLID
	}
}

// returnPath is the way back to a dialler. The LIDs are those that the REQ travelled with,
// not those that it names: they are the same in an honest REQ, unless a router came between.
func (m *CM) returnPath(from mad.Address, r *req) subnet.Path {
	local := m.cfg.Binding
	v := verbs.AddressVector{
		Port: local.Port, SL: r.sl, StaticRate: r.rate,
		Global: r.hopLimit > 0 || local.Attr.GRHRequired, DGID: r.diallerGID, GIDIndex: local.GID.Index,
		HopLimit: r.hopLimit, TrafficClass: r.trafficClass, FlowLabel: r.flowLabel,
	}
	if local.Attr.InfiniBand {
		v.DLID, v.SourcePathBits = from.LID, from.PathBits
		if !r.subnetLocal {
			v.SL = from.SL
		}
	} else {
		v.Global, v.HopLimit = true, cmp.Or(r.hopLimit, roceHopLimit)
	}
	return m.withOurClass(subnet.Path{Vector: v, MTU: r.mtu, PacketLifetime: max(r.ackTimeout, 1) - 1})
}
