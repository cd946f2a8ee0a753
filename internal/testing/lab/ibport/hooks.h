/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Forced in front of two of rxe's files, to turn three of their calls towards receive.c. */
#include "ibport.h"

#ifdef IBPORT_HOOK_ARRIVALS
#define rxe_resp_queue_pkt(qp, skb) ibport_admit(qp, skb, rxe_resp_queue_pkt)
#define rxe_comp_queue_pkt(qp, skb) ibport_admit(qp, skb, rxe_comp_queue_pkt)
#else
#define rxe_cq_post(cq, cqe, solicited) ibport_complete(qp, cq, cqe, solicited)
#endif
