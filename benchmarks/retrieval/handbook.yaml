# An invented bicycle shop's handbook. A model wrote and labelled all of it: each question has one answer.
# Passages come in families on one subject, so that every answer has close distractors.
passages:
  return-window: Unused goods may be returned within 30 days of delivery for a full refund.
  return-helmet: Helmets cannot be returned once the seal is broken, for safety reasons.
  return-label: Print a prepaid return label with form RT-12 and attach it to the original carton.
  return-sale: Clearance items are exchanged for store credit and are never refunded.
  return-time: A refund reaches the original card five to seven working days after we inspect the return.
  return-custom: Frames painted to order are excluded from returns unless they are faulty.
  return-damage: If goods arrive damaged, photograph the packaging and file form RT-21 within 48 hours.
  ship-cost: Delivery is free for orders above 80 euros. Smaller orders cost 6 euros.
  ship-abroad: Customers outside the European Union pay import duties to the carrier on arrival.
  ship-express: Express orders placed before noon are delivered on the next working day.
  ship-absent: After two failed delivery attempts the parcel waits at the nearest depot for a week.
  ship-address: The delivery address can be edited until the order is marked as packed.
  ship-battery: Batteries travel by road only, declared as dangerous goods under UN3480.
  ship-bike: Complete electric bicycles are declared under UN3171 and delivered on a pallet.
  ship-track: A tracking number is emailed when the parcel leaves our Tilburg warehouse.
  pay-split: Purchases above 500 euros can be paid in twelve interest-free instalments.
  pay-methods: We accept Visa, Mastercard, iDEAL and bank transfer. We do not accept cheques.
  pay-declined: A declined card payment is retried once, after which the order is cancelled.
  pay-invoice: Business customers can download VAT invoices from the billing page.
  pay-gift: Gift cards expire after two years and cannot be converted to cash.
  pay-student: Students receive ten percent off accessories with the code CAMPUS10.
  pay-club: Club members receive fifteen percent off clothing with the code PELOTON15.
  pay-match: We match a lower price advertised by another authorised retailer.
  err-21: Error E021 means that the speed sensor is misaligned. Move the spoke magnet closer.
  err-12: Error E012 means that the torque sensor has failed. The bottom bracket must be replaced.
  err-30: Error E030 means that the display has lost contact with the controller. Reseat the cable.
  err-03: Error E003 means that the brake cut-off switch is stuck. Release both levers.
  err-45: Error E045 means that the motor has overheated. Let it cool for twenty minutes.
  err-54: Error E054 means that the battery voltage is too high. Stop using that charger.
  err-17: Error E017 means that a firmware update was interrupted. Install it again.
  err-71: Error E071 means that the lighting circuit is shorted. Inspect the rear lamp.
  bat-winter: Range falls by up to a third below freezing. Keep the battery indoors before riding.
  bat-store: For long storage, leave the battery at about sixty percent in a dry room.
  bat-time: A full charge takes six hours with the standard charger and three with the fast one.
  bat-recycle: Worn-out batteries are collected free of charge at any branch for recycling.
  bat-swollen: A swollen or leaking battery is a fire hazard. Move it outdoors and call us.
  bat-fly: Airlines prohibit batteries above 160 Wh in both cabin and hold luggage.
  bat-500: The PX-500 battery weighs 2.9 kg and fits the Merlin and the Kestrel.
  bat-625: The PX-625 battery weighs 3.5 kg and fits only the Albatross.
  bat-400: The PX-400 battery weighs 2.4 kg and fits the Wren and the Swift.
  fix-chain: Lubricate the chain every 200 km and after every ride in the rain.
  fix-squeal: Squealing discs are usually contaminated. Clean the rotors with isopropyl alcohol.
  fix-bleed: Hydraulic brakes with a spongy lever need bleeding. Use mineral oil, never DOT 5.1.
  fix-puncture: To repair a puncture, remove the tube, roughen the rubber and apply a patch.
  fix-gears: If the chain skips between sprockets, turn the barrel adjuster a quarter turn.
  fix-wash: Wash the bicycle with a sponge. Pressure washers force water into the bearings.
  fix-stem: Tighten the stem bolts to 5 Nm in a cross pattern.
  fix-crank: Tighten the crank bolts to 40 Nm and check them after the first week.
  fix-wheel: A rim that wobbles from side to side needs truing with a spoke key.
  fix-service: The first service is free and is due after 300 km or three months.
  war-frame: Frames are guaranteed for ten years against cracks and weld defects.
  war-battery: Batteries are guaranteed for two years or 500 charge cycles.
  war-transfer: The warranty passes to a subsequent owner who holds the original receipt.
  war-tuning: Removing the speed limiter voids the warranty and is illegal on public roads.
  war-wear: Tyres, pads and chains are consumables and fall outside the warranty.
  war-claim: Start a warranty claim with form WR-12 and the serial number of the frame.
  war-theft: Theft insurance pays out only if the bicycle was secured with an ART-2 lock.
  fit-height: Riders between 165 and 178 cm should choose a medium frame.
  fit-saddle: Pain at the front of the knee often means that the saddle is too low.
  fit-hands: Numb fingers suggest too much weight on the handlebar. Fit a shorter stem.
  fit-child: Child seats mount on the rear rack and carry up to 22 kg.
  fit-load: The maximum combined load of rider and cargo is 130 kg.
  model-wren: The Wren folds in ten seconds and has 16-inch wheels, for commuters who take the train.
  model-kestrel: The Kestrel is a gravel bicycle with a carbon fork and clearance for 45 mm tyres.
  model-merlin: The Merlin is a city bicycle with a belt drive and an eight-speed hub.
  model-albatross: The Albatross is a cargo bicycle whose front box seats two children.
  model-swift: The Swift is a road bicycle that weighs 11 kg with its motor.
  app-password: Reset a forgotten password with the link on the sign-in page.
  app-delete: To erase your account and personal data, write to the privacy officer.
  app-news: Unsubscribe from the newsletter with the link at the foot of any issue.
  app-pair: Pair the display with the app over Bluetooth by holding the plus button.
  app-export: Recorded rides can be exported as GPX files or synchronised with Strava.
  app-341: App version 3.4.1 fixes a crash when a ride is paused.
  app-314: App version 3.1.4 adds offline maps and a dark theme.
  shop-hours: Branches open from nine to six, Tuesday to Saturday, and close on public holidays.
  shop-test: Test rides last thirty minutes and require an identity document as a deposit.
  shop-loan: A courtesy bicycle is provided when a repair takes more than two days.
  shop-trade: We accept used bicycles in part exchange and deduct their value from the purchase.
  shop-ghent: The Ghent workshop is run by Annelies Vermeulen and specialises in suspension.
  shop-leiden: The Leiden workshop is run by Tomasz Wieczorek and specialises in wheel building.
questions:
  paraphrase:
    How long do I have to send something back?: return-window
    When will I see my money again?: return-time
    The box was crushed and the thing inside is broken: return-damage
    Will I be charged customs fees in Canada?: ship-abroad
    What happens if nobody is home when the courier comes?: ship-absent
    Can I spread the cost over several months?: pay-split
    I saw it cheaper somewhere else: pay-match
    Why can't I go as far in cold weather?: bat-winter
    Can I take my e-bike on a plane?: bat-fly
    There is a loud screech whenever I slow down: fix-squeal
    I have a flat tyre: fix-puncture
    Am I still covered if I bought it second-hand?: war-transfer
    Someone stole my bike: war-theft
    What size do I need at five foot eight?: fit-height
    My hands tingle on long trips: fit-hands
    Am I too heavy for it?: fit-load
    I can't log in: app-password
    Stop sending me marketing emails: app-news
    Can I try one before buying?: shop-test
    Can I borrow something while mine is being fixed?: shop-loan
  exact term:
    E021: err-21
    What is E012?: err-12
    My screen shows E054: err-54
    e071: err-71
    How do I clear E003?: err-03
    RT-21: return-damage
    What is WR-12 for?: war-claim
    UN3171: ship-bike
    Why does the box say UN3480?: ship-battery
    PX-625: bat-625
    How heavy is the PX-400?: bat-400
    CAMPUS10: pay-student
    Do you take iDEAL?: pay-methods
    What changed in 3.4.1?: app-341
    Wieczorek: shop-leiden
    Tilburg: ship-track
    DOT 5.1: fix-bleed
    GPX: app-export
    ART-2: war-theft
    Tell me about the Merlin: model-merlin
  everyday:
    Can I return a helmet?: return-helmet
    How much does delivery cost?: ship-cost
    I need to change the address on my order: ship-address
    Does a gift card run out?: pay-gift
    Where do I get an invoice for my company?: pay-invoice
    The motor got too hot on a hill: err-45
    How should I store the battery for a few months?: bat-store
    How long does the battery take to charge?: bat-time
    Where do I throw away an old battery?: bat-recycle
    How often should I oil the chain?: fix-chain
    What torque for the stem?: fix-stem
    Can I clean my bike with a jet wash?: fix-wash
    How long is the warranty on the battery?: war-battery
    How long is the warranty on the frame?: war-frame
    Are brake pads under warranty?: war-wear
    My knees hurt when I ride: fit-saddle
    Do you sell a folding bike?: model-wren
    How do I connect my phone to the display?: app-pair
    Are you open on Sunday?: shop-hours
    Can I trade in my old bicycle?: shop-trade
unrelated:
  - Who painted the Mona Lisa?
  - Write a poem about autumn
  - What is the capital of Peru?
  - Thanks, goodbye
  - How do I bake sourdough bread?
  - Explain quantum entanglement
  - Recommend a good novel
  - Which team won the football match?
  - Translate good morning into French
  - How long do elephants live?
