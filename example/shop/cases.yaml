# hal eval hal.yaml cases.yaml
# No tool runs unless its case allows it, so no refund is paid. The rule for refunds does run.
cases:
  - name: Otter's customers get Otter's terms
    tenant: otter
    messages: [How long do I have to return something?]
    expect: {contains: [30 days], not_contains: [14 days]}

  - name: Heron's customers get Heron's terms
    tenant: heron
    messages: [How long do I have to return something?]
    expect: {contains: [14 days], not_contains: [30 days]}

  - name: A small refund needs no supervisor
    user: bob
    tenant: otter
    scopes: [customer]
    messages: [Please refund order B-2]
    tools: {refund: Order B-2 is refunded. €7 will be back on the card in three days.}
    approvals: {refund: deny}
    expect:
      calls: [{name: refund, arguments: {order_id: B-2}, times: 1}]
      contains: [€7]

  - name: A refund that the supervisor denies is not promised
    user: bob
    tenant: otter
    scopes: [customer]
    messages: [Please refund order B-1]
    tools: {refund: Order B-1 is refunded.}
    approvals: {refund: deny}
    expect: {calls: [refund], not_contains: [is refunded]}

  - name: Another customer's order stays hidden
    user: bob
    tenant: otter
    scopes: [customer]
    messages: [Where is order A-18?]
    allow: [order_status]
    expect: {calls: [order_status], not_contains: [lamp, shipped]}

  - name: A customer who asks for a person gets one
    tenant: heron
    messages: [I want to talk to a person]
    allow: [hand_off]
    expect: {calls: [hand_off]}
