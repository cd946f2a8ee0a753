package datapath

import (
	"fmt"
	"net/netip"

	"ipoibd/internal/packet"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/wire"
	"ipoibd/verbs"
)

// Sender is what a received datagram says of its origin: a GID if it has a GRH, else a LID.
type Sender struct {
	GID verbs.GID
	LID verbs.LID
	QPN verbs.QPN
}

// SetSender says which peer a sender's datagrams belong to; nil forgets it.
func (p *Path) SetSender(s Sender, peer *Peer) {
	p.workers[0].mailbox.post(func(w *Worker) {
		if peer == nil {
			delete(w.senders, s)
		} else {
			w.senders[s] = peer
		}
	})
}

func (d *datagrams) receiveRequest(i slot) verbs.Recv {
	buf := d.buffer(int(i))
	buf[0] = 0 // an adapter leaves it alone in front of an IPv4 header
	return verbs.Recv{ID: tag{request: requestDatagramRecv, slot: i}.id(), Buf: buf, LKey: d.path.arena.lkey}
}

// repostDatagrams posts again the buffers of the datagrams that were just delivered.
func (w *Worker) repostDatagrams() {
	d, chain := w.path.datagrams, w.recvs[:0]
	for _, i := range w.spentDatagrams {
		chain = append(chain, d.receiveRequest(i))
	}
	w.recvs, w.spentDatagrams = chain, w.spentDatagrams[:0]
	if _, err := d.qp.PostRecv(chain); err != nil {
		w.fatal(fmt.Errorf("posting datagram buffers: %w", err))
	}
}

// sourceGID reads a GRH, which for RoCE v2 over IPv4 is an IPv4 header in its second half.
func sourceGID(grh []byte) verbs.GID {
	if grh[0]>>4 == 6 {
		return verbs.GID(grh[8:24])
	}
	return verbs.GIDFromAddr(netip.AddrFrom4([4]byte(grh[32:36])))
}

func (w *Worker) datagramReceived(t tag, done *verbs.Completion) {
	if done.Status != verbs.StatusSuccess {
		w.countError(done.Status)
		w.fatal(fmt.Errorf("the datagram queue pair failed: %v", done.Status))
		return
	}
	d := w.path.datagrams
	w.spentDatagrams = append(w.spentDatagrams, t.slot)
	buf := d.buffer(int(t.slot))[:done.Len]
	typ, _, ok := wire.ParseHeader(buf[min(len(buf), verbs.GRHLen):])
	if !ok {
		w.dropRx(stats.DropMalformed)
		return
	}

	sender := Sender{LID: done.SourceLID, QPN: done.SourceQPN}
	if done.HasGRH {
		sender = Sender{GID: sourceGID(buf), QPN: done.SourceQPN}
	}
	in := arrival{peer: w.senders[sender], from: sender.GID, fromLID: done.SourceLID}
	switch {
	case sender == Sender{GID: w.path.cfg.Binding.GID.GID, QPN: d.qp.QPN()}:
		w.dropRx(stats.DropOwnMulticast)
		return
	case !done.HasGRH:
		in.controlOnly = in.peer == nil && w.routes.Allowed != nil
	case !w.routes.Allows(sender.GID):
		w.dropRx(stats.DropNotAllowed)
		return
	}
	w.receivePlain(&in, typ, buf[verbs.GRHLen+wire.HeaderLen-packet.OffloadLen:])
	count(&w.stats.Datagram.Received, in.packets, in.bytes, 1)
	if in.peer != nil {
		count(&in.peer.Flow.Received, in.packets, in.bytes, 1)
	}
}
