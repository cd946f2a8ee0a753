//go:build cgo

#include <errno.h>
#include "batch.h"

// CHAIN requests are built on the stack at a time: 9 KiB of sends.
enum { CHAIN = 64, ACK_EVERY = 256 };

static size_t chain_length(size_t left) { return left < CHAIN ? left : CHAIN; }

struct batch_result batch_post_send(struct ibv_qp *qp, const struct go_send *sends, size_t count,
				    struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	struct batch_result result = {0};
	struct ibv_send_wr wr[CHAIN];
	struct ibv_sge sge[CHAIN];

	while (result.done < count && !result.error) {
		size_t n = chain_length(count - result.done);
		struct ibv_send_wr *bad = NULL;

		for (size_t i = 0; i < n; i++) {
			const struct go_send *send = &sends[result.done + i];

			sge[i] = (struct ibv_sge){send->buf, send->len, send->lkey};
			wr[i] = (struct ibv_send_wr){
				.wr_id = send->id,
				.next = i + 1 < n ? &wr[i + 1] : NULL,
				.sg_list = &sge[i],
				.num_sge = send->len > 0, // some adapters read a length of 0 as 2 GiB
				.opcode = IBV_WR_SEND,
				.send_flags = (send->signaled ? IBV_SEND_SIGNALED : 0) |
					      (send->inlined ? IBV_SEND_INLINE : 0),
				.wr.ud = {ah, qpn, qkey},
			};
		}
		result.error = ibv_post_send(qp, wr, &bad);
		// An error that blames no request is rxe's doorbell failing: all of them are queued.
		result.done += result.error && bad ? (size_t)(bad - wr) : n;
	}
	return result;
}

struct batch_result batch_post_recv(struct ibv_qp *qp, struct ibv_srq *srq,
				    const struct go_recv *recvs, size_t count)
{
	struct batch_result result = {0};
	struct ibv_recv_wr wr[CHAIN];
	struct ibv_sge sge[CHAIN];

	while (result.done < count && !result.error) {
		size_t n = chain_length(count - result.done);
		struct ibv_recv_wr *bad = NULL;

		for (size_t i = 0; i < n; i++) {
			const struct go_recv *recv = &recvs[result.done + i];

			sge[i] = (struct ibv_sge){recv->buf, recv->len, recv->lkey};
			wr[i] = (struct ibv_recv_wr){
				.wr_id = recv->id,
				.next = i + 1 < n ? &wr[i + 1] : NULL,
				.sg_list = &sge[i],
				.num_sge = recv->len > 0,
			};
		}
		result.error = srq ? ibv_post_srq_recv(srq, wr, &bad) : ibv_post_recv(qp, wr, &bad);
		if (!result.error)
			result.done += n;
		else if (bad) // otherwise the queue refused the whole chain
			result.done += bad - wr;
	}
	return result;
}

struct batch_result batch_poll(struct ibv_cq *cq, struct go_completion *into, size_t room)
{
	struct batch_result result = {0};
	struct ibv_wc wc[CHAIN];

	while (result.done < room) {
		int n = ibv_poll_cq(cq, chain_length(room - result.done), wc);

		if (n < 0) // not an errno; and what was polled before it must not be lost
			result.error = result.done ? 0 : EIO;
		for (int i = 0; i < n; i++)
			into[result.done++] = (struct go_completion){
				.id = wc[i].wr_id,
				.len = wc[i].byte_len,
				.qpn = wc[i].qp_num,
				.status = wc[i].status,
				.has_grh = wc[i].wc_flags & IBV_WC_GRH,
				.source_lid = wc[i].slid,
				.source_qpn = wc[i].src_qp,
			};
		if (n < CHAIN)
			break;
	}
	return result;
}

int batch_arm(struct ibv_cq *cq) { return ibv_req_notify_cq(cq, 0); }

struct notification batch_take(struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq;
	void *context;

	errno = EIO; // a short read sets none
	if (ibv_get_cq_event(channel, &cq, &context))
		return (struct notification){.error = errno == EAGAIN ? 0 : errno};

	unsigned *unacknowledged = context; // acknowledging takes a mutex

	if (++*unacknowledged == ACK_EVERY) {
		ibv_ack_cq_events(cq, ACK_EVERY);
		*unacknowledged = 0;
	}
	return (struct notification){.cq = cq};
}
