/*
 * Leaves a queue pair in the middle of receiving a message into a buffer of its SRQ, puts it in the
 * error state, and prints what follows. The argument is the port's LID.
 */
#include <err.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(ok) ((ok) ? (void)0 : err(1, #ok))

enum { PACKET = 1024 };

static void connect_to(struct ibv_qp *qp, struct ibv_qp *peer, int lid)
{
	struct ibv_qp_attr a = {
		.port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num, .ah_attr = { .dlid = lid, .port_num = 1 },
	};

	a.qp_state = IBV_QPS_INIT;
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	a.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	a.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				    IBV_QP_MAX_QP_RD_ATOMIC));
}

int main(int argc, char **argv)
{
	static volatile char sent[PACKET] = { 1 }, received[2 * PACKET];
	struct ibv_context *device = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_pd *pd = ibv_alloc_pd(device);
	struct ibv_mr *from = ibv_reg_mr(pd, (void *)sent, sizeof(sent), 0);
	struct ibv_mr *to = ibv_reg_mr(pd, (void *)received, sizeof(received), IBV_ACCESS_LOCAL_WRITE);
	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_RC, .cap = { .max_send_wr = 1, .max_send_sge = 2 },
		.send_cq = ibv_create_cq(device, 4, NULL, NULL, 0), .recv_cq = ibv_create_cq(device, 4, NULL, NULL, 0),
		.srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { .max_wr = 1, .max_sge = 1 } }),
	};
	struct ibv_qp *sender = ibv_create_qp(pd, &init), *receiver = ibv_create_qp(pd, &init);
	struct ibv_sge buffer = { (uintptr_t)received, sizeof(received), to->lkey };
	/* The second half has no key, so only the first is ever sent. */
	struct ibv_sge halves[] = { { (uintptr_t)sent, PACKET, from->lkey }, { (uintptr_t)sent, PACKET, 0 } };
	struct ibv_recv_wr *bad_receive;
	struct ibv_send_wr *bad_send;
	struct ibv_async_event event;
	struct ibv_wc wc;

	MUST(argc == 2 && sender && receiver);
	connect_to(sender, receiver, atoi(argv[1]));
	connect_to(receiver, sender, atoi(argv[1]));
	MUST(!ibv_post_srq_recv(init.srq, &(struct ibv_recv_wr){ .wr_id = 7, .sg_list = &buffer, .num_sge = 1 }, &bad_receive));
	MUST(!ibv_post_send(sender, &(struct ibv_send_wr){ .opcode = IBV_WR_SEND, .sg_list = halves, .num_sge = 2 }, &bad_send));
	while (!received[0])
		;

	MUST(!ibv_modify_qp(receiver, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	do {
		MUST(!ibv_get_async_event(device, &event));
		ibv_ack_async_event(&event);
	} while (event.event_type != IBV_EVENT_QP_LAST_WQE_REACHED || event.element.qp != receiver);
	while (ibv_poll_cq(init.recv_cq, 1, &wc) == 1)
		printf("buffer %d: %s\n", (int)wc.wr_id, ibv_wc_status_str(wc.status));
	return 0;
}
