<?xml version="1.0" encoding="UTF-8"?>
<npcs zone="Reed Marsh">
  <npc id="2001" name="Bog Toad" level="3" type="monster">
    <stats hp="46" attack="7" defence="4" speed="60"/>
    <drops>
      <drop item="100" min="2" max="9" chance="70"/> <!-- Copper Coin -->
      <drop item="201" min="1" max="2" chance="35"/> <!-- Toad Slime -->
    </drops>
  </npc>
  <npc id="2002" name="Marsh Wisp" level="7" type="monster">
    <stats hp="88" attack="19" defence="2" speed="140"/>
    <drops>
      <drop item="100" min="8" max="21" chance="70"/> <!-- Copper Coin -->
      <drop item="202" min="1" max="1" chance="18"/> <!-- Wisp Ember -->
    </drops>
  </npc>
  <npc id="2003" name="Heron King" level="12" type="boss">
    <stats hp="2400" attack="54" defence="31" speed="110"/>
    <skills>
      <skill name="Wing Gust" cooldown="12"/>
      <skill name="Spear Beak" cooldown="30"/>
    </skills>
    <drops>
      <drop item="100" min="300" max="520" chance="100"/> <!-- Copper Coin -->
      <drop item="301" min="1" max="1" chance="25"/> <!-- Reed Bow -->
      <drop item="303" min="1" max="1" chance="4"/> <!-- Moonstone Ring -->
    </drops>
  </npc>
</npcs>
